"""What is kept in memory stays bounded, and does not travel to workers."""

import pickle

from tokenfeed.shards.lazy import Memo


def test_a_memo_over_its_limit_forgets_all_but_the_newest_values():
    memo = Memo(10)
    memo.put("a", 1, 6)
    memo.put("b", 2, 6)
    assert [memo.get(key) for key in "abcd"] == [1, 2, None, None]
    memo.put_all({"c": 3, "d": 4}, 1000)
    assert [memo.get(key) for key in "abcd"] == [None, None, 3, 4]


def test_a_memo_is_pickled_empty():
    memo = Memo(10)
    assert memo.put("a", 1, 1) == 1
    assert pickle.loads(pickle.dumps(memo)).get("a") is None
