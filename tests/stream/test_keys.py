"""The hashes that seed orders and stand in states. If one changes, a resumed run gets other batches."""

from fractions import Fraction

import pytest

from tokenfeed.stream import Bucket, Concat, Pack, Pad
from tokenfeed.stream.core.cutting import Cutting
from tokenfeed.stream.planning import keys


@pytest.mark.parametrize(
    ("layout", "cutting", "seed", "expected"),
    [
        (Pack(8, batch_size=2), Cutting(8), 0, "26d9a035ac0d59073edfac64402deb65"),
        (
            Concat(8, batch_size=2, isolate=False),
            Cutting(0, span=64),
            None,
            "3717055fb21e4322266e037315beded8",
        ),
        (
            Bucket(8, max_tokens=64, overlap=2),
            Cutting(8, 2, wrap=True),
            7,
            "8b1c0b39f10dcb7d1e166a49c8bb6188",
        ),
        (
            Pad(8, batch_size=2, overflow="drop"),
            Cutting(8, drop=True, sides="target", second=4),
            7,
            "26b4bb9bdd9bb5f61d6de6da852bd4a9",
        ),
    ],
)
def test_the_key_of_a_streams_settings_never_changes(layout, cutting, seed, expected):
    assert keys.settings_key(layout, cutting, seed) == expected


def test_the_keys_of_plans_never_change():
    assert keys.corpora_key("s", ["a", "b"], [0, 1]) == "19f891448848c03414b4192709f75b24"
    assert keys.corpora_key("s", ["a", "b"], [1]) == "c73ca9564bd57b892ede61aab155946f"
    assert keys.rest_of_epoch_key("c", "p", 1) == "f759cc88fadd97020bffef734f3f40b7"
    assert (keys.mixture_key("s", None), keys.mixture_key("s", "p")) == (
        "s",
        "2ff7f78c2468de7e0385ca7e77753767",
    )
    assert keys.stage_key("s", ["a", "b"], {1: Fraction(1, 3)}, 99) == "d9dce7a4f28684b2a99f2df30f0a7e89"


def test_the_keys_of_orders_and_states_never_change():
    assert (keys.stage_seed(7, 1, None), keys.stage_seed(7, 1, "ab")) == (
        3638226348067875726,
        7952102613109449578,
    )
    assert keys.order_key("k", 7, 4, False, None) == "k 7 4 False"
    assert keys.order_key("k", None, 1, True, 0) == "k None 1 True 0"
    assert keys.past_key("p", 2, 1, [("o", 5)]) == "9a9262f23204c2be2a2468cdba1e0dca"
    assert keys.union_fingerprint(["a", "b"]) == "e932d71afddc92588044f8a624582c4c"
    assert keys.stage_mark("m", "k", 4, 9) == "12fcd63f"
