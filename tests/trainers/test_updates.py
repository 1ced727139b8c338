"""`loader.updates` and `batch.loss_weight`: an update's gradient is that of the mean over its labels."""

from pathlib import Path

import pytest
import torch

from support.batches import plains
from support.corpora import make_documents, varied_lengths, write_corpus
from support.torchrun import torchrun
from support.training import causal_model, gradients_of_updates
from tokenfeed.shards import UsageError
from tokenfeed.stream import Pack, TokenStream

PACK = Pack(16, batch_size=3)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("updates"), make_documents(varied_lengths(51, 22)))


def test_two_ranks_with_updates_of_two_get_the_gradients_of_one_rank_with_four(corpus, tmp_path):
    stream, model = TokenStream(corpus, PACK), causal_model()
    assert len(stream) % 2 and len(stream) > 8
    alone = gradients_of_updates(model, stream.loader().updates(4))
    for number, gradient in enumerate(alone):
        batches = [stream.batch_at(at, epoch=0) for at in range(len(stream))[4 * number : 4 * number + 4]]
        model.zero_grad()
        joined = {
            key: torch.cat([each[key] for each in batches]) for key in ("input_ids", "position_ids", "labels")
        }
        model(**joined, use_cache=False).loss.backward()
        torch.testing.assert_close(gradient, torch.cat([each.grad.flatten() for each in model.parameters()]))
    job = Path(__file__).with_name("updates_job.py")
    statuses, output = torchrun(job, corpus.url, tmp_path / "gradients", 2, processes=2)
    assert statuses == [0], output
    torch.testing.assert_close(torch.load(tmp_path / "gradients"), alone)


def test_updates_go_on_from_a_state_and_then_into_the_next_epoch(corpus):
    stream = TokenStream(corpus, PACK)
    whole, first, second = plains(stream), stream.loader(), stream.loader()
    seen = next(first.updates(3))
    second.load_state_dict(first.state_dict())
    assert plains([*seen, *(batch for update in second.updates(2) for batch in update)]) == whole
    assert {batch.epoch for update in second.updates(5) for batch in update} == {1}


def test_an_update_that_fails_halfway_is_not_counted_and_comes_again(corpus):
    failures = [KeyError]

    def fail_once(batch):
        if batch.position == 6 and failures:
            raise failures.pop()

    loader = TokenStream(corpus, PACK).map(fail_once).loader()
    updates = loader.updates(4)
    next(updates)
    with pytest.raises(KeyError):
        next(updates)
    assert loader.state_dict()["position"] == 4
    assert [batch.position for batch in next(updates)] == [4, 5, 6, 7]


def test_ranks_without_a_process_group_are_refused_and_other_batches_have_no_weight(corpus):
    stream = TokenStream(corpus, PACK, dp_rank=0, dp_world_size=2)
    with pytest.raises(UsageError, match="Start the process group"):
        stream.loader().updates(2)
    with pytest.raises(UsageError, match=r"loader\.updates"):
        _ = stream.batch_at(0).loss_weight
