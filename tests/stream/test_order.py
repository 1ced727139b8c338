"""Literal orders. A stored state means a place in these, so they must never change within a plan version."""

import pytest

from support.batches import plains
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards.format.manifest import digest
from tokenfeed.stream import Bucket, Concat, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.core.randomness import derive_key, permutation, permuted
from tokenfeed.stream.planning.lanes import Lanes, default_lanes


def starts(stream, count):
    return [[piece[3:5] for piece in stream.batch_at(position).pieces.tolist()] for position in range(count)]


def whole(stream):
    return digest(repr([batch["pieces"] for batch in plains(stream)]).encode())[:12]


def test_the_hash_and_the_shuffles():
    assert derive_key(0, 1, 2) == 4200486071987119452
    assert permutation(7, 10).tolist() == [2, 3, 9, 0, 5, 1, 6, 7, 8, 4]
    assert [permuted(7, 10, place) for place in range(10)] == [7, 5, 8, 6, 2, 0, 9, 1, 3, 4]


def test_lanes_deal_one_batch_from_each_stretch_in_turn():
    assert [Lanes(3, 8).tracks(range(p, p + 1))[0].batches[0] for p in range(8)] == [0, 3, 6, 1, 4, 7, 2, 5]
    assert [default_lanes(buffers) for buffers in (1, 15, 16, 95, 96, 767, 768, 10**6)] == [
        1,
        1,
        2,
        4,
        12,
        48,
        96,
        96,
    ]


@pytest.mark.parametrize(
    ("layout", "length", "first", "everything"),
    [
        (Pack(16, batch_size=2), 1236, [[(181, 16), (529, 32)], [(119, 0), (279, 16)]], "d3d786479c13"),
        (
            Concat(16, batch_size=2),
            1225,
            [[(507, 0), (73, 0), (73, 2)], [(195, 126), (307, 64), (307, 78)]],
            "cdc2e984daf6",
        ),
        (Bucket(16, batch_size=2), 1363, [[(277, 16), (184, 16)], [(166, 96), (249, 64)]], "0c65322b73ee"),
        (Bucket(16, max_tokens=32), 1295, [[(277, 16), (184, 16)], [(31, 32), (307, 80)]], "6f227b987610"),
        (Pad(16, batch_size=2), 1363, [[(164, 80), (490, 112)], [(271, 0), (31, 32)]], "f94d18455cef"),
    ],
    ids=["pack", "concat", "bucket", "max_tokens", "pad"],
)
def test_the_order_of_each_layout(corpus, layout, length, first, everything):
    stream = TokenStream(corpus, layout, seed=1, plan_version=1)
    stream.set_epoch(2)
    assert (len(stream), starts(stream, 2), whole(stream)) == (length, first, everything)


def test_the_order_over_several_regions_and_stages(corpus, tmp_path):
    many = write_corpus(tmp_path, make_documents(varied_lengths(700, 60)), shard_blocks=1)
    assert whole(TokenStream(many, Pack(64, batch_size=2))) == "b4ac9121374a"
    stages = [Mix({corpus: 2, many: 1}, tokens=30_000), Mix({many: 1})]
    assert whole(TokenStream(stages, Pack(16, batch_size=8), plan_version=1)) == "3de031d0e530"
