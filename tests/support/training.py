"""Small corpora and models for trainers, and the plain loop that says what their losses should be."""

import itertools
from types import SimpleNamespace

import torch

from support.batches import again
from support.corpora import make_documents, varied_lengths, write_corpus
from support.families import tiny_model
from tokenfeed.stream import MaskedLM, Pack, Pad, TokenStream

RATE = 0.1

DOCUMENTS = {
    # 10 batches of `PACK`, of which the last is short.
    "small": make_documents(varied_lengths(36, 16)),
    "ten": make_documents([5, 16, 3, 9, 2, 12, 7, 14, 4, 11], salt=5),
    "hundred": make_documents([2 + length for length in varied_lengths(100, 14)], salt=9),
    "large": make_documents(varied_lengths(200, 140)),
    "wrapped": [[0, *(4 + id_ % 900 for id_ in ids), 2] for ids in make_documents(varied_lengths(21, 14))],
}
PACK = Pack(16, batch_size=2)


def write_corpora(folder):
    for name, documents in DOCUMENTS.items():
        roberta = {"pad_id": 1, "eos_id": 2, "mask_id": 3, "special_ids": (0, 1, 2, 3), "first_position": 2}
        write_corpus(folder / name, documents, **roberta | {"wrap": (1, 1)} if name == "wrapped" else {})


def causal_stream(data, **options):
    return TokenStream(data / "small", PACK, **options)


def forked_union(data):
    return TokenStream([data / "small", data / "ten"], PACK).fork(5, layout=Pad(16, batch_size=3))


def masked_stream(data):
    """11 batches, of which the last has one document."""
    return TokenStream(data / "wrapped", Pad(16, batch_size=2), objective=MaskedLM(0.3))


def ordered_stream(data, name="ten", batch_size=2, **options):
    return TokenStream(data / name, Pad(16, batch_size=batch_size), shuffle=False, **options)


def causal_model(dropout=0.0, **settings):
    settings = {"num_hidden_layers": 1, "pad_token_id": 0, "attention_dropout": dropout} | settings
    return tiny_model("llama", "CausalLM", **settings).train()


def masked_model():
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return tiny_model("roberta", "MaskedLM", num_hidden_layers=1, **still).train()


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def mean_loss(model, batches):
    total = sum(model(**batch).loss * batch.num_labels for batch in batches)
    return total / sum(batch.num_labels for batch in batches)


def plain_loop(model, stream, epochs=1, accumulation=1, loss=mean_loss):
    """SGD on the mean loss over each update's labels, in one process. `stream` may list the updates."""
    optimizer, losses, seen = torch.optim.SGD(model.parameters(), RATE), [], []
    for batches in (
        stream if isinstance(stream, list) else _updates(again(stream).loader(), epochs, accumulation)
    ):
        value = loss(model, batches)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
        seen += batches
    return SimpleNamespace(losses=losses, batches=seen, weights=weights(model))


def _updates(loader, epochs, accumulation):
    for _ in range(epochs):
        rest = iter(loader)
        while batches := list(itertools.islice(rest, accumulation)):
            yield batches


def assert_same_training(run, expected):
    torch.testing.assert_close(run.losses, expected.losses, atol=2e-4, rtol=0)
    torch.testing.assert_close(run.weights, expected.weights, atol=2e-4, rtol=0)


def gradients_of_updates(model, updates):
    """For each of `loader.updates`, the gradient of all parameters as one vector."""
    found = []
    for update in updates:
        model.zero_grad()
        for batch in update:
            (model(**batch).loss * batch.loss_weight).backward()
        found.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
    return found
