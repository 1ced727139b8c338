"""Streams and models for the model check, its verdict, and what the real model does."""

import warnings

import torch

from support.corpora import make_documents, write_corpus
from support.families import tiny_model
from tokenfeed.shards import UsageError
from tokenfeed.stream import CausalLM, MaskedLM, TokenStream

DOCUMENTS = [[2 + id_ % 990 for id_ in ids] for ids in make_documents([5, 9, 7, 70])]
DECODERS = ("gpt2", "llama", "opt", "bloom", "mpt", "mamba")


def make_stream(path, layout, objective=None, documents=DOCUMENTS, **facts):
    """It has no guard, so that a test can see what an unfit model does with the batches."""
    facts = {"pad_id": 1, "mask_id": 999, "special_ids": (0, 1, 999)} | facts
    corpus = write_corpus(path, documents, **facts)
    return TokenStream(corpus, layout, objective=objective or MaskedLM(), shuffle=False, check_model=False)


def verdict(stream, model):
    """The error and the warnings, as two texts."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            stream.check(model)
            error = ""
        except UsageError as raised:
            error = str(raised)
    return error, "\n".join(str(each.message) for each in caught if each.filename == __file__)


def pair_for(path, family, layout, **settings):
    first = 2 if family in ("roberta", "xlm-roberta", "mpnet") else 0
    objective, head = (CausalLM(), "CausalLM") if family in DECODERS else (MaskedLM(), "MaskedLM")
    return make_stream(path, layout, objective, first_position=first), tiny_model(family, head, **settings)


@torch.no_grad()
def leak(stream, model):
    """Whether the logits of a row's last document change with the tokens before it."""
    found = False
    for batch in stream:
        other = batch["input_ids"].clone()
        lasts = {row: (column, length) for row, column, _, _, _, length in batch.pieces.tolist()}
        for row, (column, _) in lasts.items():
            other[row, :column] = 5
        # Prompt tuning puts the logits of its virtual tokens first.
        old, new = (
            model(**each).logits[:, -other.shape[1] :] for each in (batch, batch | {"input_ids": other})
        )
        for row, (column, length) in lasts.items():
            found |= bool((old - new)[row, column : column + length].abs().max() > 1e-4)
    return found
