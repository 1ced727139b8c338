"""A compressed input is read whole, or is an error."""

import random
import struct

import pytest
import zstandard

from support.building import COMPRESSORS, as_jsonl, make_texts, read, save, values
from tokenfeed.shards import DataError

TEXTS = make_texts(40)


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_files_joined_with_cat_read_whole(tmp_path, extension):
    data, compress = as_jsonl(TEXTS), COMPRESSORS[extension]
    joined = compress(data[:999]) + compress(b"") + bytes(4) + compress(data[999:]) + bytes(5000)
    assert values(save(tmp_path / f"a.jsonl.{extension}", joined)) == TEXTS


def test_zstd_with_skippable_frames_and_a_window_of_two_gigabytes(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    frame = stream.compress(as_jsonl(TEXTS)) + stream.flush()
    assert zstandard.get_frame_parameters(frame).window_size == 1 << 31
    skippable = struct.pack("<III", 0x184D2A50, 4, len(frame))
    assert values(save(tmp_path / "a.jsonl.zst", (skippable + frame) * 2)) == TEXTS * 2


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_cut_anywhere_is_an_error_even_when_skipping(tmp_path, extension):
    first = COMPRESSORS[extension](as_jsonl(TEXTS[:3]))
    data = first + COMPRESSORS[extension](as_jsonl(TEXTS[3:5]))
    for cut in set(range(len(data))) - {len(first)}:
        with pytest.raises(DataError, match=rf"a\.jsonl\.{extension} is cut short or corrupt|Empty"):
            read(save(tmp_path / f"a.jsonl.{extension}", data[:cut]), strict=False)


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_changed_byte_is_an_error_or_changes_nothing(tmp_path, extension):
    member = COMPRESSORS[extension](as_jsonl(TEXTS))
    places = [*range(12), *range(len(member) - 4, len(member) + 12)]
    errors = 0
    for place in places + random.Random(0).sample(range(2 * len(member)), 40):
        data = bytearray(member * 2)
        data[place] ^= 0x55
        try:
            assert values(save(tmp_path / f"a.jsonl.{extension}", data), strict=False) == TEXTS * 2
        except DataError as error:
            assert f"a.jsonl.{extension} is " in str(error)
            errors += 1
    assert errors > 50


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_output_far_larger_than_the_input_arrives_whole(tmp_path, extension):
    text = "x" * (3 << 20)
    assert values(save(tmp_path / f"a.{extension}", COMPRESSORS[extension](f"{text}\nend".encode()))) == [
        text,
        "end",
    ]
