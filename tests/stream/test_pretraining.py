"""What the adapters of the pretraining frameworks share. tests/frameworks/ has the adapters themselves."""

import pytest

from support.pretraining import PACK, STREAMS, positions_in, rows_of, write_corpora
from tokenfeed.shards import UsageError
from tokenfeed.stream import CausalLM, Concat, Pack, Pad, TokenStream
from tokenfeed.stream.adapters.pretraining import Shifted, on_rank, packing_of
from tokenfeed.stream.loading.feed import timeline_of


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_corpora(tmp_path_factory.mktemp("pretraining"))


def assert_shifted_as_in_plain_python(batch, isolates):
    shifted, rows = Shifted.of(batch), rows_of(batch, isolates)
    assert shifted.labels.tolist() == [row.labels for row in rows]
    most = max(len(row.spans) for row in rows)
    assert shifted.spans.tolist() == [row.spans + [0] * (most - len(row.spans)) for row in rows]
    assert shifted.positions().tolist() == [positions_in(row.spans) for row in rows]
    assert shifted.used_rows == sum(any(row.real) for row in rows)
    assert (shifted.labels != -100).sum() == batch.num_labels


@pytest.mark.parametrize("name", STREAMS)
def test_shifted_batches_equal_plain_python_with_short_batches_and_fillers(data, name):
    for rank in range(3):
        stream = STREAMS[name](data, dp_rank=rank, dp_world_size=3)
        for batch in stream:
            assert_shifted_as_in_plain_python(batch, stream.layout.isolates)


@pytest.mark.parametrize("layout", [Pack(512, batch_size=3, align=8), Concat(512, batch_size=3)])
def test_shifted_batches_equal_plain_python_in_the_middle_of_a_production_corpus(production, layout):
    stream = TokenStream(production / "long", layout, objective=CausalLM())
    assert_shifted_as_in_plain_python(stream.batch_at(len(stream) // 2), True)


def test_a_framework_gives_its_rank_to_a_copy_of_the_stream(data):
    stream = STREAMS["pack"](data)
    assert [batch.position for batch in on_rank(stream, 1, 3, "It").loader().steps(3)] == [1, 4, 7]
    assert [batch.position for batch in stream.loader().steps(3)] == [0, 1, 2]
    with pytest.raises(UsageError, match=r"rank 0 of 2, and It .* rank 1 of 3\. Leave out dp_rank"):
        on_rank(STREAMS["pack"](data, dp_rank=0, dp_world_size=2), 1, 3, "It")
    with pytest.raises(UsageError, match="takes a TokenStream, not a Loader"):
        on_rank(stream.loader(), 1, 3, "It")


@pytest.mark.parametrize(
    ("layout", "objective", "advice"),
    [
        (Pad(32, batch_size=2), CausalLM(), r"Use Pack\(32, "),
        (PACK, None, r"Use objective=CausalLM\(\), not None"),
        (PACK, CausalLM(first_position=2), "first_position=0"),
    ],
)
def test_batches_that_no_framework_takes_are_refused(data, layout, objective, advice):
    with pytest.raises(UsageError, match=advice):
        packing_of(timeline_of(TokenStream(data / "web", layout, objective=objective)).last, "It")


@pytest.mark.parametrize(
    "change", [lambda batch: batch.context_shard(0, 2), lambda batch: batch | {"labels": batch["labels"][:1]}]
)
def test_a_map_that_moves_the_boundaries_is_refused(data, change):
    with pytest.raises(UsageError, match="Change only their values"):
        Shifted.of(STREAMS["aligned"](data).map(change).batch_at(0))
