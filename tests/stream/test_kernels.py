"""Each compiled loop against a plain version that reads like its definition."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenfeed.stream.core.cutting import Cutting, Segments, cut_pieces
from tokenfeed.stream.core.kernels import copy, falling_sizes, in_place, longest_first, ranges
from tokenfeed.stream.core.randomness import derive_key, draw, permutation, permuted
from tokenfeed.stream.layouts.pack import best_fit, spread_fit
from tokenfeed.stream.planning.arranging import fused_sizes

SIZES = st.lists(st.integers(1, 20), min_size=1, max_size=60)


@given(SIZES)
def test_best_fit_puts_each_piece_in_the_fullest_row_that_takes_it(sizes):
    sizes.sort(reverse=True)
    row_of, opened, room = best_fit(np.array(sizes), 20)
    rooms = []
    for number, (size, row) in enumerate(zip(sizes, row_of, strict=True)):
        fitting = [left for left in rooms if left >= size]
        if fitting:
            assert rooms[row] == min(fitting)
        else:
            assert (row, opened[row]) == (len(rooms), number)
            rooms.append(20)
        rooms[row] -= size
    assert room.tolist() == rooms


@given(SIZES, st.integers(1, 5), st.integers(1, 8))
def test_spread_fit_puts_each_piece_in_the_emptiest_row_under_the_cap(sizes, most, least_rows):
    sizes.sort(reverse=True)
    rows, expected = [[] for _ in range(least_rows)], []
    for size in sizes:
        fitting = [(sum(row), at) for at, row in enumerate(rows) if len(row) < most and sum(row) + size <= 20]
        expected.append(min(fitting)[1] if fitting else len(rows))
        rows += [] if fitting else [[]]
        rows[expected[-1]].append(size)
    row_of, opened = spread_fit(np.array(sizes), 20, most, least_rows)
    assert row_of.tolist() == expected
    assert opened.tolist() == [expected.index(row) for row in range(max(expected) + 1)]


def test_only_pieces_that_carry_on_one_document_in_one_row_are_fused():
    # Document, start, size, batch and row.
    pieces = [(1, 0, 2, 0, 0), (1, 2, 3, 0, 0), (1, 5, 1, 0, 0), (1, 6, 4, 0, 1), (1, 10, 2, 1, 1)]
    pieces += [(1, 13, 1, 1, 1), (2, 14, 5, 1, 1)]
    assert fused_sizes(*np.array(pieces).T.copy()).tolist() == [6, 0, 0, 4, 2, 1, 5]


@given(SIZES)
def test_counting_sorts_equal_sorted(sizes):
    order = list(range(len(sizes)))[::-1]
    assert falling_sizes(np.array(sizes, np.int32)).tolist() == sorted(sizes, reverse=True)
    assert longest_first(np.array(sizes), np.array(order)).tolist() == sorted(order, key=lambda i: -sizes[i])


@in_place
def copy_stretch(source, at, target, to, count):
    copy(source, at, target, to, count)


@pytest.mark.parametrize(("narrow", "wide"), [("u1", "u1"), ("u2", "u2"), ("u2", "i8"), ("u4", "i8")])
def test_a_copy_is_right_up_to_both_ends_and_never_writes_outside_its_array(narrow, wide):
    source = np.iinfo(narrow).max - np.arange(27, dtype=narrow)
    for at, to, count in itertools.product(range(0, 28, 3), range(28), range(28)):
        if max(at, to) + count <= 27:
            memory = np.zeros(27 + 16, wide)
            copy_stretch(source, at, memory[8:-8], to, count)
            assert memory[: 8 + to + count].tolist() == [0] * (8 + to) + source[at : at + count].tolist()
            assert not memory[min(8 + to + count + 7, 8 + 27) :].any()


@given(SIZES, st.integers(0, 2), st.booleans(), st.booleans())
def test_documents_that_fit_are_cut_alike_with_and_without_a_long_one(sizes, prefix, wrap, truncate):
    def cut(lengths):
        length, none = np.array(lengths) + prefix, np.zeros(len(lengths), np.int64)
        segments = Segments(np.array([len(lengths)]), none, length, length, none + prefix, none, none)
        return [
            each[: len(sizes)].tolist() for each in cut_pieces(segments, Cutting(22, 3, truncate, wrap))[1:6]
        ]

    assert cut(sizes) == cut([*sizes, 50])


def test_ranges_are_joined():
    assert ranges(np.array([5, 2, 9]), np.array([7, 2, 10])).tolist() == [5, 6, 9]


@given(
    st.integers(6, 90),
    st.integers(0, 5),
    st.integers(0, 1),
    st.integers(9, 40),
    st.integers(0, 2),
    st.integers(2, 25),
)
def test_cutting_does_not_depend_on_where_blocks_end(length, prefix, suffix, width, overlap, block):
    expected, start = [], prefix
    while True:
        body = min(width - prefix - suffix, length - suffix - start)
        expected.append((start, prefix + body + suffix))
        if start + body == length - suffix:
            break
        start += body - overlap
    offsets = np.arange(0, length, block)
    same = [np.full(len(offsets), value) for value in (1, length, prefix, suffix)]
    segments = Segments(same[0], offsets, np.minimum(offsets + block, length), *same[1:], document=same[0])
    pieces = cut_pieces(segments, Cutting(width, overlap, False, True))
    assert list(zip(pieces.start.tolist(), pieces.size.tolist(), strict=True)) == expected
    assert pieces.segment.tolist() == [0] + [start // block for start, _ in expected[1:]]
    assert pieces.size.sum() - pieces.extra.sum() == length


def test_draw_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [draw(1234567, counter) for counter in range(3)] == [value >> 1 for value in published]
    assert derive_key(5) == draw(0, 5)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 17, 1023, 1025])
def test_both_shuffles_are_permutations(count):
    assert sorted(permutation(3, count).tolist()) == list(range(count))
    assert sorted(permuted(3, count, place) for place in range(count)) == list(range(count))


@pytest.mark.parametrize("shuffle", [permutation, lambda key, n: [permuted(key, n, i) for i in range(n)]])
def test_each_value_is_equally_likely_at_each_place(shuffle):
    seen = np.zeros((20, 20))
    for number in range(2000):
        seen[np.arange(20), shuffle(derive_key(number), 20)] += 1
    # Chi-squared with 361 degrees of freedom is above 480 once in 30,000 tries.
    assert ((seen - 100) ** 2 / 100).sum() < 480
