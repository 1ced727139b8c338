"""Records with an id, a language and a score, and the formats that people save them in."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from support.building import as_lines, as_tar, make_texts

KEEP = ["id", "lang", "quality=meta.score"]


def make_records(count, first=0):
    """Every seventh has no score, and the scores of the first hundred are whole numbers."""
    return [
        {
            "id": f"d{at}",
            "text": text,
            "lang": ["en", "de", "NA"][at % 3],
            "meta": {"score": None if at % 7 == 3 else at % 10 if at < 100 else at % 10 + 0.5},
        }
        for at, text in enumerate(make_texts(count, seed=first), first)
    ]


def columns_of(records):
    return {
        "id": [each["id"] for each in records],
        "lang": [each["lang"] for each in records],
        "quality": [each["meta"]["score"] for each in records],
    }


def jsonl(records):
    return as_lines(map(json.dumps, records))


def _table(records, delimiter):
    text = io.StringIO()
    rows = [[each["id"], each["text"], each["lang"], each["meta"]["score"]] for each in records]
    csv.writer(text, delimiter=delimiter).writerows([["id", "text", "lang", "meta.score"], *rows])
    return text.getvalue().encode()


def _arrow(records, write):
    data = io.BytesIO()
    write(pa.Table.from_pylist(records), data)
    return data.getvalue()


def _tar(records, metadata):
    members = []
    for at, record in enumerate(records):
        facts = {key: value for key, value in record.items() if key != "text"}
        members += [
            (f"s{at}.{metadata}", json.dumps(facts).encode()),
            (f"s{at}.txt", record["text"].encode()),
        ]
    return as_tar(members)


FILES = {
    "a.jsonl": jsonl,
    "flat.jsonl": lambda records: jsonl(
        each | {"meta": None, "meta.score": each["meta"]["score"]} for each in records
    ),
    "list.json": lambda records: json.dumps(records, indent=1).encode(),
    "wrapped.json": lambda records: json.dumps({"data": records}).encode(),
    "a.csv": lambda records: _table(records, ","),
    "a.tsv": lambda records: _table(records, "\t"),
    "a.parquet": lambda records: _arrow(records, pyarrow.parquet.write_table),
    "a.arrow": lambda records: _arrow(records, pyarrow.feather.write_feather),
    "json.tar": lambda records: as_tar(
        (f"{at}.json", json.dumps(each).encode()) for at, each in enumerate(records)
    ),
    "txt.tar": lambda records: _tar(records, "json"),
    "meta.tar": lambda records: _tar(records, "meta.json"),
}
