"""Whatever calls a program makes of a loader, its next batch is the one that plain counting gives."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.corpora import make_documents, write_corpus
from tokenfeed.stream import Pad, TokenStream

STEPS = 4
CALLS = ["steps", "stop early", "whole loop", "skip", "seek", "set_epoch", "resume"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("small"), make_documents([5] * STEPS))


# A loop that asks for just one batch can be a look, which test_loops.py covers.
@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(CALLS), st.integers(2, 2 * STEPS + 1)), min_size=6, max_size=15))
def test_any_calls_repeat_no_batch_and_pass_over_only_those_they_name(small, calls):
    def new_loader():
        return TokenStream(small, Pad(8, batch_size=1)).loader()

    loader, done = new_loader(), 0
    for call, number in [*calls, ("steps", 2)]:
        (epoch, position), batches, count = divmod(done, STEPS), [], 0
        if call == "steps":
            batches, count = list(loader.steps(number)), number
        elif call == "stop early":
            batches, count = list(itertools.islice(loader, number)), min(number, STEPS - position)
        elif call == "whole loop":
            batches, count = list(loader), STEPS - position
        elif call == "skip":
            loader.skip(number)
            done += number
        elif call == "seek":
            loader.seek(number % STEPS)
            done = epoch * STEPS + number % STEPS
        elif call == "set_epoch":
            loader.set_epoch(epoch + number - 1)
            done = (epoch + number - 1) * STEPS
        else:
            state, loader = json.loads(json.dumps(loader.state_dict())), new_loader()
            loader.load_state_dict(state)
        expected = [divmod(step, STEPS) for step in range(done, done + count)]
        assert [(batch.epoch, batch.position) for batch in batches] == expected
        done += count
        assert (loader.epoch, loader.position) == divmod(done, STEPS)
