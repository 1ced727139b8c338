"""The same records give the same corpus from any container, each written by its own library."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import webdataset
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.building import as_lines, as_tar, read, save, texts_of, values
from tokenfeed.shards import DataError

TEXT = st.text("ab é\n\"'🙂", max_size=8).map(lambda text: f"x{text}")
# Arrow has one type and one order of keys for a whole column, so each key keeps both here.
ARGUMENTS = st.fixed_dictionaries(
    {"id": TEXT},
    optional={
        "count": st.integers(0, 9),
        "tags": st.lists(TEXT, max_size=2),
        "place": st.fixed_dictionaries({"city": TEXT}, optional={"near": st.booleans()}),
    },
)
CALL = st.fixed_dictionaries({"function": st.fixed_dictionaries({"name": TEXT, "arguments": ARGUMENTS})})
ASKED = st.fixed_dictionaries({"role": st.just("user"), "content": TEXT}, optional={"name": TEXT})
REPLY = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": TEXT},
    optional={"tool_calls": st.lists(CALL, min_size=1, max_size=2)},
)
RECORD = st.fixed_dictionaries(
    {
        "text": TEXT,
        "meta": st.fixed_dictionaries({"body": TEXT}, optional={"more": ARGUMENTS}),
        "ids": st.lists(st.integers(5, 50), min_size=1, max_size=3),
        "messages": st.tuples(ASKED, REPLY).map(list),
    }
)


def conversation(**arguments):
    call = {"function": {"name": "look", "arguments": arguments}}
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "tool_calls": [call]}]
    return {"text": "t", "meta": {"body": "b"}, "ids": [7], "messages": messages}


TWO_SHAPES = [conversation(id="a", count=1), conversation(id="b", tags=["c"])]


def containers(records, folder):
    table, frame = pa.Table.from_pylist(records), pd.DataFrame(records)
    dataset = datasets.Dataset.from_list(records)
    with_json = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    jsonl = save(folder / "a.jsonl", as_lines(map(json.dumps, records)))
    pq.write_table(table, folder / "a.parquet")
    pyarrow.feather.write_feather(table, folder / "a.arrow")
    frame.to_parquet(folder / "frame.parquet")
    frame.to_json(folder / "frame.jsonl", orient="records", lines=True)
    frame.to_json(folder / "frame.json", orient="table")
    with_json.to_parquet(folder / "json.parquet")
    with_json.save_to_disk(folder / "saved")
    names = ("a.parquet", "a.arrow", "frame.parquet", "frame.jsonl", "frame.json", "json.parquet", "saved")
    return {
        "JSONL": jsonl,
        **{name: folder / name for name in names},
        "list": records,
        "table": table,
        "frame": frame,
        "frame of Arrow": pd.read_parquet(folder / "a.parquet", dtype_backend="pyarrow"),
        "dataset": dataset,
        "dataset with JSON": with_json,
        "streamed": dataset.to_iterable_dataset(),
        "streamed and mapped": dataset.to_iterable_dataset().map(dict),
    }


@settings(max_examples=12)
@given(st.lists(RECORD, min_size=1, max_size=4))
@example(TWO_SHAPES)
def test_every_container_gives_the_records_that_were_put_in(tmp_path_factory, records):
    for name, inputs in containers(records, tmp_path_factory.mktemp("containers")).items():
        assert values(inputs) == [each["text"] for each in records], name
        assert values(inputs, field="meta.body") == [each["meta"]["body"] for each in records], name
        assert values(inputs, field="ids") == [each["ids"] for each in records], name
        found = [
            {key: each[key] for key in ("messages", "meta")}
            for each in values(inputs, keys=("messages", "meta"))
        ]
        expected = [{key: each[key] for key in ("messages", "meta")} for each in records]
        # As JSON, since 1 == 1.0 == True.
        assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True), name


def test_every_container_gives_the_same_chat_corpus(tmp_path, build):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}"
        "{{ call.function.arguments | tojson }}{% endfor %}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    found = containers(TWO_SHAPES, tmp_path)
    corpora = [
        build(found[name], tmp_path / f"out {name}", kind="chat", tokenizer=tokenizer)
        for name in ("JSONL", "a.parquet", "saved", "dataset", "frame")
    ]
    assert '{"id": "b", "tags": ["c"]}' in texts_of(corpora[0])[1]
    assert [corpus.fingerprint for corpus in corpora] == [corpora[0].fingerprint] * len(corpora)


def test_a_frame_that_came_from_arrow_has_lists_and_no_added_nulls():
    records = [conversation(id="a", city="b"), conversation(id="c", tags=["d"])]
    frame = pa.Table.from_pylist(records).to_pandas()
    assert values(frame, keys=("messages",)) == [{"messages": each["messages"]} for each in records]
    assert values(pd.DataFrame([{"text": "a"}, {"id": 1}])) == ["a", "<null field>"]


def test_arrow_maps_and_nulls_that_were_written(tmp_path):
    arguments = pa.array([[("a", "b")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(
        pa.table({"map": arguments, "schema": [{"default": None, "n": 1}]}), tmp_path / "a.parquet"
    )
    assert values(tmp_path / "a.parquet", keys=("map", "schema")) == [
        {"map": {"a": "b"}, "schema": {"default": None, "n": 1}}
    ]


@pytest.mark.parametrize("indent", [None, 1])
def test_one_json_object_around_a_list_gives_its_records(tmp_path, indent):
    def found(value, **options):
        return values(save(tmp_path / "a.json", f"{json.dumps(value, indent=indent)}\n".encode()), **options)

    rows = [{"text": "a"}, {"text": "b", "score": float("nan")}]
    assert found({"data": [{"text": "a"}]}) == ["a"]
    assert found({"data": [{"id": 1}, {"text": "a"}]}) == ["<missing field>", "a"]
    assert found({"version": 1, "rows": rows, "columns": [{"name": "text"}]}, step=7) == ["a", "b"]
    assert found({"data": [{"messages": []}]}, keys=("messages",)) == [{"messages": []}]
    assert found({"comments": rows, "text": "the post"}) == ["the post"]
    assert found({"train": rows, "test": rows[:1]}) == ["<missing field>"]
    assert read(tmp_path / "a.json")[0][1].message.endswith('Pass field="train.text"')
    assert values(tmp_path / "a.json", field="train.text") == ["a", "b"]


def test_a_large_object_around_a_list_is_not_read_by_sections(tmp_path, build):
    texts = [f"{at} " + "word " * 60 for at in range(1000)]
    path = save(tmp_path / "a.json", json.dumps({"data": [{"text": text} for text in texts]}).encode())
    corpus = build(path, tmp_path / "out")
    assert (texts_of(corpus), corpus.origin(-1)) == (texts, ("a.json", 1000))


def test_the_advice_for_lines_that_hold_lists_works(tmp_path):
    path = save(
        tmp_path / "a.jsonl", b'{"data": [{"text": "a"}, {"text": "b"}]}\n{"data": [{"text": "c"}, {}]}\n'
    )
    for field in ("text", "data"):
        assert read(path, field=field)[0][1].message.endswith('Pass field="data.text"')
    assert values(path, field="data.text") == ["a", "b", "c", "<missing field>"]


def test_a_webdataset_key_ends_at_the_first_dot(tmp_path):
    path = tmp_path / "a.tar"
    with webdataset.TarWriter(str(path)) as sink:
        sink.write({"__key__": "v1.0/1", "txt": "one", "meta.json": {"url": "u1"}, "seg.png": b"\xff"})
        sink.write(
            {"__key__": "v1.0/2", "txt": "two", "meta.json": {"url": "u2", "text": "no"}, "de.txt": "zwei"}
        )
        sink.write({"__key__": "v1.0/3", "en.txt": "three", "meta.json": {"url": "u3"}})
    assert values(path) == ["one", "two", "<other text member>", "three"]
    assert values(path, field="url") == ["u1", "u2", "u3"]
    assert values(path, field="de.txt")[1] == "zwei"
    assert [each["url"] for each in values(path, keys=("url",))] == ["u1", "u2", "u3"]


def test_files_in_a_tar_that_share_a_key_are_not_lost_silently(tmp_path):
    for extension, content in (("txt", b"a"), ("json", b'{"text": "a"}')):
        path = save(tmp_path / "a.tar", as_tar((f"notes.v{at}.{extension}", content) for at in range(3)))
        ((_, problem),) = read(path)
        assert problem.bad and "unpack it" in problem.message
        assert values(save(path, as_tar((f"2101.{at}.{extension}", content) for at in range(3)))) == ["a"] * 3


def test_records_from_pandas_have_lists_where_it_gives_arrays(tmp_path):
    pq.write_table(pa.Table.from_pylist(TWO_SHAPES), tmp_path / "a.parquet")
    records = pd.read_parquet(tmp_path / "a.parquet").to_dict("records")
    assert values(records, keys=("messages",)) == TWO_SHAPES
    assert values(records, field="messages.content") == ["q", "a", "q", "a"]


def test_a_tar_header_that_starts_with_zeros_is_not_taken_for_padding(tmp_path):
    data = bytearray(as_tar([("0.txt", b"a"), ("1.txt", b"b")]))
    data[1024:1536] = bytes(512)
    with pytest.raises(DataError, match="cut or corrupt tar"):
        read(save(tmp_path / "a.tar", data))
