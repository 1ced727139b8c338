import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import DataCollatorForLanguageModeling

from support.batches import in_step_order, plain, plains, rank_streams
from support.corpora import make_documents, varied_lengths, write_corpus
from support.families import tiny_model
from support.vocabularies import loaded
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, Concat, MaskedLM, Pack, Pad, TokenStream
from tokenfeed.stream.core.randomness import Use, derive_key, draw

BOS, PAD, EOS, UNK, MASK = SPECIALS = range(5)
LAYOUTS = [Bucket(24, batch_size=5), Bucket(24, max_tokens=96), Pad(24, batch_size=5), Pack(24, batch_size=3)]


def wrapped(lengths):
    """Documents with so many tokens between BOS and EOS. Some of those are UNK."""
    bodies = [ids[:-1] for ids in make_documents([length + 1 for length in lengths])]
    return [[BOS, *(UNK if id_ in SPECIALS else id_ for id_ in body), EOS] for body in bodies]


def write(path, documents, **options):
    facts = {"pad_id": PAD, "bos_id": BOS, "eos_id": EOS, "mask_id": MASK, "special_ids": tuple(SPECIALS)}
    return write_corpus(path, documents, wrap=(1, 1), **facts | {"first_position": 2} | options)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write(tmp_path_factory.mktemp("lines"), wrapped([1 + n for n in varied_lengths(83, 60)]))


def masks(batches):
    """For each piece: where it comes from, its ids as shown, and its labels."""
    found = []
    for batch in batches:
        for row, column, _, document, offset, length in batch.pieces.tolist():
            cells = row, slice(column, column + length)
            found.append(
                (document, offset, batch["input_ids"][cells].tolist(), batch["labels"][cells].tolist())
            )
    return found


def restored(batch):
    return torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])


def defined_masks(ids, probability, key):
    """The definition, in plain Python, for a document that fits in a row."""
    shown, labels = list(ids), [-100] * len(ids)
    free = [k for k, id_ in enumerate(ids) if id_ not in SPECIALS]
    wanted = max(1, (len(free) * round(probability * 2**32) + draw(key, 0) % 2**32) >> 32)
    for turn in range(min(wanted, len(free))):
        pick = turn + draw(key, 2 * turn + 2) % (len(free) - turn)
        k, free[pick] = free[pick], free[turn]
        other, tenth = divmod(draw(key, 2 * k + 1), 10)
        labels[k], shown[k] = ids[k], MASK if tenth < 8 else 5 + other % 995 if tenth == 8 else ids[k]
    return shown, labels


def test_masks_equal_their_definition(corpus):
    stream = TokenStream(corpus, Pad(64, batch_size=4), objective=MaskedLM(0.3), seed=7)
    stream.set_epoch(2)
    for batch in stream:
        key = draw(draw(derive_key(7, Use.OBJECTIVE), 2), batch.position)
        for document, _, shown, labels in masks([batch]):
            own = draw(draw(key, document), 1)
            assert (shown, labels) == defined_masks(corpus[document].tolist(), 0.3, own)


def test_masks_are_the_same_in_every_version(tmp_path):
    corpus = write(tmp_path, [[BOS, *range(10, 20), EOS], [BOS, 20, 21, 22, EOS]])
    (batch,) = TokenStream(corpus, Pad(12, batch_size=2), objective=MaskedLM(0.6), shuffle=False)
    assert batch["input_ids"].tolist() == [
        [0, 4, 4, 543, 13, 4, 4, 16, 17, 18, 4, 2],
        [0, 4, 21, 389, 2, 1, 1, 1, 1, 1, 1, 1],
    ]
    assert [row[row != -100].tolist() for row in batch["labels"]] == [[10, 11, 12, 14, 15, 19], [20, 22]]


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_only_ordinary_tokens_change_and_every_piece_has_a_label(corpus, layout):
    clean = TokenStream(corpus, layout, objective=None)
    for batch, unmasked in zip(TokenStream(corpus, layout, objective=MaskedLM()), clean, strict=True):
        labelled = batch["labels"] != -100
        assert plain(batch) | {"input_ids": restored(batch).tolist(), "labels": None} == plain(unmasked) | {
            "labels": None,
            "num_labels": labelled.sum(),
        }
        assert not np.isin(batch["labels"], SPECIALS).any()
        assert not np.isin(batch["input_ids"][labelled], [BOS, PAD, EOS, UNK]).any()
        for _, _, shown, labels in masks([batch]):
            assert set(labels) != {-100} or set(shown) <= {UNK, EOS}


@pytest.mark.parametrize("overflow", ["split", "truncate"])
@pytest.mark.parametrize("kind", [Pad, Bucket, Pack])
def test_every_piece_keeps_its_wrapping(tmp_path, kind, overflow):
    corpus = write(tmp_path, [[BOS, *range(10, 19), EOS]])
    stream = TokenStream(corpus, kind(6, batch_size=1, overflow=overflow), objective=MaskedLM())
    rows = sorted([id_ for id_ in restored(batch)[0].tolist() if id_ != PAD] for batch in stream)
    pieces = [[BOS, 10, 11, 12, 13, EOS], [BOS, 14, 15, 16, 17, EOS], [BOS, 18, EOS]]
    assert rows == pieces[: 3 if overflow == "split" else 1]


def shares(batches):
    """Of ordinary tokens those labelled, and of those the masked, the random and the kept."""
    counts = Counter()
    for batch in batches:
        labelled = batch["labels"] != -100
        shown, labels = batch["input_ids"][labelled], batch["labels"][labelled]
        counts.update(
            tokens=int(batch["attention_mask"].sum()) - 2 * len(batch["labels"]),
            labels=len(labels),
            masked=int((shown == 50264).sum()),
            kept=int((shown == labels).sum()),
        )
    masked, kept = counts["masked"] / counts["labels"], counts["kept"] / counts["labels"]
    return np.array([counts["labels"] / counts["tokens"], masked, 1 - masked - kept, kept]), counts


@pytest.mark.parametrize("probability", [0.15, 0.4])
def test_shares_match_the_collator_of_transformers(tmp_path, probability):
    documents = [[BOS, *range(100, 107 + length), EOS] for length in varied_lengths(4000, 80)]
    corpus = write(
        tmp_path, documents, size=50265, mask_id=50264, special_ids=(0, 1, 2, 3, 50264), block_tokens=4096
    )
    ours, counts = shares(TokenStream(corpus, Bucket(128, batch_size=64), objective=MaskedLM(probability)))
    collate = DataCollatorForLanguageModeling(loaded("roberta"), mlm_probability=probability, seed=1)
    theirs, _ = shares(
        collate([{"input_ids": ids} for ids in documents[first : first + 500]])
        for first in range(0, 4000, 500)
    )
    wanted = np.array([probability, 0.8, 0.1, 0.1])
    deviation = np.sqrt(wanted * (1 - wanted) / [counts["tokens"], *[counts["labels"]] * 3])
    assert (abs(ours - wanted) < 4 * deviation).all()
    assert (abs(ours - theirs) < 4 * 2**0.5 * deviation).all()


def test_every_place_and_every_replacement_is_as_likely(tmp_path):
    corpus = write(tmp_path, [[BOS, *[5] * 10, EOS]] * 6000, size=9, block_tokens=4096)
    (batch,) = TokenStream(corpus, Pad(12, batch_size=6000), objective=MaskedLM(0.25))
    by_place = (batch["labels"] != -100).sum(dim=0)[1:-1]
    assert (abs(by_place - 1500) < 4 * (1500 * 0.75) ** 0.5).all()
    by_replacement = batch["input_ids"].flatten().bincount()[6:]
    assert len(by_replacement) == 3
    assert (abs(by_replacement - 375) < 4 * 375**0.5).all()


def test_a_tiny_probability_still_labels_every_batch(corpus):
    stream = TokenStream(corpus, Pad(64, batch_size=1), objective=MaskedLM(1e-6))
    assert [batch.num_labels for batch in stream] == [1] * len(corpus)


def test_masks_are_fresh_in_each_epoch_and_for_each_seed(corpus):
    def labels(seed, epoch):
        stream = TokenStream(corpus, Pad(64, batch_size=83), objective=MaskedLM(), seed=seed, shuffle=False)
        return stream.batch_at(0, epoch=epoch)["labels"] != -100

    first = labels(0, 0)
    assert torch.equal(first, labels(0, 0))
    for other in labels(0, 1), labels(1, 0):
        assert 0.05 < (first & other).sum() / first.sum() < 0.3


@pytest.mark.parametrize("ranks", [2, 7, 41])
@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_masks_do_not_depend_on_the_ranks_even_in_split_batches(corpus, layout, ranks):
    alone = masks(TokenStream(corpus, layout, objective=MaskedLM()))
    assert masks(in_step_order(rank_streams(corpus, layout, ranks, objective=MaskedLM()))) == alone


def test_masks_do_not_depend_on_workers_a_resume_or_pickling(corpus):
    def make():
        return TokenStream(corpus, LAYOUTS[0], objective=MaskedLM())

    unbroken = plains(make().loader().steps(50))
    before = make().loader(2)
    seen = plains(before.steps(9))
    after = pickle.loads(pickle.dumps(make())).loader(1)
    after.load_state_dict(before.state_dict())
    assert seen + plains(after.steps(41)) == unbroken

    other = TokenStream(corpus, LAYOUTS[0], objective=MaskedLM(0.2)).loader()
    with pytest.raises(UsageError, match=r"MaskedLM\(0\.2\)"):
        other.load_state_dict(before.state_dict())


def test_overlap_and_hidden_tokens_are_never_labels(tmp_path):
    hidden = np.array([1, 0, 0, *[1] * 6, 0, 1, 1], np.uint8)
    corpus = write(tmp_path, [[BOS, *range(10, 20), EOS]], token_columns={"loss_mask": [hidden]})
    (batch,) = TokenStream(corpus, Pad(7, batch_size=4, overlap=2), objective=MaskedLM(1), shuffle=False)
    assert [row[row != -100].tolist() for row in batch["labels"]] == [[12, 13, 14], [15, 16, 17], [19]]


@pytest.mark.parametrize(("family", "first"), [("roberta", 2), ("bert", 0)])
def test_packed_and_left_padded_pieces_get_the_logits_that_they_get_alone(tmp_path, family, first):
    corpus = write(tmp_path, wrapped([5, 9, 3, 30, 2]), first_position=first)
    model = tiny_model(family, "MaskedLM")
    for layout in (
        Pack(24, batch_size=4),
        Pack(24, batch_size=5, align=8),
        Pad(24, batch_size=6, padding_side="left"),
    ):
        (batch,) = TokenStream(corpus, layout, objective=MaskedLM())
        logits = model(**batch).logits
        for row, column, _, _, offset, _ in batch.pieces.tolist():
            start = column - (offset > 0)
            cells = row, slice(start, batch["input_ids"][row].tolist().index(EOS, start) + 1)
            alone = model(batch["input_ids"][cells][None]).logits[0]
            torch.testing.assert_close(logits[cells], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["roberta", "bert", "modernbert"])
@pytest.mark.parametrize("layout", [Bucket(8, batch_size=2), Pack(8, batch_size=2)], ids=repr)
def test_a_batch_with_nothing_to_mask_has_zero_loss_and_gradients(tmp_path, family, layout):
    corpus = write(tmp_path, [[BOS, UNK, EOS]])
    model = tiny_model(family, "MaskedLM")
    only_special, filler = in_step_order(
        rank_streams(corpus, layout, 2, objective=MaskedLM(), check_model=False)
    )
    assert (len(only_special.pieces), len(filler.pieces)) == (1, 0)
    for batch in only_special, pickle.loads(pickle.dumps(filler)).to("cpu", copy=True):
        loss = model(**batch).loss
        loss.backward()
        assert (type(loss), loss.item(), batch.num_labels) == (torch.Tensor, 0, 0)
    assert all(not each.grad.any() for each in model.parameters())


def test_labels_joined_to_those_of_a_filler_keep_their_usual_loss(tmp_path):
    (filler,) = rank_streams(write(tmp_path, wrapped([3])), Pad(8, batch_size=1), 2, objective=MaskedLM())[1]
    real, logits = torch.tensor([3, 1]), torch.arange(40.0).view(10, 4).sin()
    loss = torch.nn.CrossEntropyLoss()
    assert loss(logits, torch.cat([real, filler["labels"][0]])) == loss(logits[:2], real)
    compiled = torch.compile(lambda a, b: loss(a, b.view(-1)), fullgraph=True, backend="eager")
    assert compiled(logits[:8], filler["labels"]) == 0


@pytest.mark.parametrize("probability", [0, -0.1, 15, float("nan"), True, "0.15", None])
def test_a_probability_out_of_range_is_refused(probability):
    with pytest.raises(UsageError, match="probability must be above 0 and at most 1"):
        MaskedLM(probability)


def test_a_stream_that_cannot_be_masked_is_refused(corpus, tmp_path):
    with pytest.raises(UsageError, match="Use Pack, Bucket or Pad"):
        TokenStream(corpus, Concat(8, batch_size=1), objective=MaskedLM())
    with pytest.raises(UsageError, match="needs a mask token"):
        TokenStream(write(tmp_path, wrapped([3]), mask_id=None), LAYOUTS[0], objective=MaskedLM())


def test_a_loader_that_does_not_shuffle_repeats_its_masks_for_evaluation(corpus):
    loader = TokenStream(corpus, Pad(32, batch_size=4), objective=MaskedLM(), shuffle=False).loader()
    assert plains(loader) == plains(loader)
