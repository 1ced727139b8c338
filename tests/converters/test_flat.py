"""Flat token files: .npy, llm.c's, and bare ids."""

import itertools
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, processors

from support.corpora import make_documents, varied_lengths
from tokenfeed.shards import DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.tools import import_tokens
from tokenfeed.tools.editing import flat

DOCUMENTS = make_documents([16, 15, 17, 1, 1, 100, *varied_lengths(11, 40)])
IDS = np.concatenate(DOCUMENTS)


def llm_c(magic, version, dtype):
    return struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()


def npy(path, values):
    np.save(path, values)
    return path


@pytest.fixture
def imported(tmp_path, tokenizer):
    def run(inputs, **options):
        corpus = import_tokens(inputs, tmp_path / "corpus", **{"tokenizer": tokenizer} | options)
        return [ids.tolist() for ids in corpus], reader_of(corpus)

    return run


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<u4", "<i8", "<u8"])
def test_npy_files_are_split_after_each_eos(tmp_path, imported, dtype):
    assert imported(npy(tmp_path / "a.npy", IDS.astype(dtype)))[0] == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "dtype"), [*(("train.bin", dtype) for dtype in flat.DTYPES), ("a.npy", "uint32")]
)
def test_bare_ids_are_read_with_dtype(tmp_path, imported, name, dtype):
    IDS.astype(dtype).tofile(tmp_path / name)
    assert imported(tmp_path / name, dtype=dtype)[0] == DOCUMENTS


@pytest.mark.parametrize("header", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_an_llm_c_header_is_not_taken_for_tokens(tmp_path, imported, header):
    (tmp_path / "a.bin").write_bytes(llm_c(*header))
    assert imported(tmp_path / "a.bin", dtype=np.dtype(header[2]))[0] == DOCUMENTS


@settings(max_examples=60)
@given(ids=st.lists(st.integers(0, 12), max_size=70))
def test_splitting_equals_its_definition(tmp_path, ids):
    ids = [0, *ids]
    expected = [[]]
    for id_ in ids:
        expected[-1].append(id_)
        if id_ == 0:
            expected.append([])
    file = flat.FlatFile(npy(tmp_path / "a.npy", ids), None, 0, 1000, False)
    found = [
        part for tokens in file.documents() for part in np.split(tokens.ids, np.cumsum(tokens.lengths)[:-1])
    ]
    assert [part.tolist() for part in found] == [document for document in expected if document]


def test_files_keep_their_order_and_their_last_tokens(tmp_path, imported):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/README.md").write_text("not ids")
    contents = {"data/b": [0, 5, 0, 6], "data/a": [7, 0], "data/c": [], "z": [8, 0, 9]}
    for name, ids in contents.items():
        npy(tmp_path / f"{name}.npy", np.array(ids, np.uint16))
    with pytest.warns(UserWarning, match="more than once.*z.npy"):
        documents, reader = imported([tmp_path / "z.npy", tmp_path / "data", tmp_path / "z.npy"])
    assert documents == [[8, 0], [9], [7, 0], [0], [5, 0], [6]]
    provenance = reader.manifest.provenance
    assert [each.name for each in provenance.inputs] == ["z.npy", "data/a.npy", "data/b.npy", "data/c.npy"]
    assert (reader.index(0).input.tolist(), provenance.counts.read) == ([0, 0, 1, 2, 2, 2], 6)
    assert provenance.counts.noted == {"no EOS at the end of a file": 2}


def test_a_file_without_the_eos_is_refused_and_both_cures_work(tmp_path, imported):
    path = npy(tmp_path / "a.npy", [1, 9, 2, 3, 9])
    with pytest.raises(
        DataError, match=r"no EOS \(id 0\) in its 5 .*`eos_id` \(its last id is 9\).*allow_no_eos"
    ):
        imported([npy(tmp_path / "good.npy", [1, 0]), path])
    assert not (tmp_path / "corpus/manifest.json").exists()
    assert imported(path, eos_id=9)[0] == [[1, 9], [2, 3, 9]]
    assert imported(path, allow_no_eos=True, overwrite=True)[0] == [[1, 9, 2, 3, 9]]


def test_a_huge_file_without_eos_is_refused_before_it_fills_memory(tmp_path, imported, monkeypatch):
    monkeypatch.setattr(flat, "LONGEST_DOCUMENT", 50)
    with pytest.raises(DataError, match=r"no EOS \(id 0\) in the 50 tokens from token 2\. .*`eos_id`"):
        imported(npy(tmp_path / "a.npy", [1, 0] + [1] * 100))


def test_documents_that_have_the_tokenizers_wrapping_are_marked_so(tmp_path, imported):
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, "a"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    documents, reader = imported(npy(tmp_path / "a.npy", [0, 2, 1, 2, 1, 0, 1, 0, 2]), tokenizer=tokenizer)
    assert documents == [[0, 2, 1], [2, 1], [0, 1], [0, 2]]
    assert (reader.index(0).prefix.tolist(), reader.index(0).suffix.tolist()) == ([1, 0, 0, 1], [1, 1, 0, 0])


def test_a_file_with_a_header_that_is_cut_anywhere_is_refused(tmp_path, imported):
    contents = [npy(tmp_path / "a.npy", IDS[:8]).read_bytes(), llm_c(20240520, 1, "<u2")]
    for data, size in itertools.product(contents, [8, 9, 11, 40, 127, 128, -8, -2, -1]):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(DataError, match="cut is cut or inconsistent"):
            imported(tmp_path / "cut")


@pytest.mark.parametrize(
    ("data", "options", "kind", "message"),
    [
        (IDS.astype("<u2").tobytes()[:-1], {"dtype": "uint16"}, DataError, "ends inside a uint16 id"),
        (IDS.astype("<u4").tobytes(), {"dtype": "uint16"}, DataError, "every second one is 0.*wider `dtype`"),
        (IDS.astype("<i8").tobytes(), {"dtype": "int32"}, DataError, "wider `dtype`"),
        (IDS[:40].astype("<u2").tobytes(), {"dtype": "uint32"}, DataError, "is not in .*`dtype`"),
        (b"Some text, not ids", {"dtype": "uint16"}, DataError, "is not in"),
        (b"", {"dtype": "uint16"}, DataError, "no tokens"),
        (bytes(4), {}, UsageError, r"Pass `dtype` .* put a\.idx beside it"),
        (bytes(4), {"dtype": "float32"}, UsageError, "`dtype` must be one of uint16"),
        (bytes(4), {"dtype": "nonsense"}, UsageError, "`dtype` must be one of uint16"),
        (bytes(4), {"dtype": "uint16", "eos_id": 1000}, UsageError, "`eos_id` must be from 0 to 999"),
        (llm_c(20240520, 1, "<u2"), {"dtype": "uint32"}, UsageError, "ids are uint16, not uint32"),
    ],
    ids=range(11),
)
def test_bytes_that_do_not_fit_the_options_are_refused(tmp_path, imported, data, options, kind, message):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(kind, match=message):
        imported(tmp_path / "a.bin", **options)
    assert not (tmp_path / "corpus/manifest.json").exists()


@pytest.mark.parametrize(
    "values", [np.ones((2, 3), int), np.ones(3), np.array([[1], None], object), np.int64(3)]
)
def test_an_array_that_is_not_one_run_of_ids_is_refused(tmp_path, imported, values):
    with pytest.raises(DataError, match="not one run of token ids"):
        imported(npy(tmp_path / "a.npy", values))


def test_inputs_that_name_nothing_are_refused(tmp_path, imported):
    with pytest.raises(DataError, match=r"no \.bin, \.idx or \.npy file at"):
        imported(tmp_path / "absent*")
    with pytest.raises(UsageError, match="no inputs"):
        imported([])
    with pytest.raises(UsageError, match=r"^memory://host/a\.npy is a URL"):
        imported("memory://me:secret@host/a.npy")
