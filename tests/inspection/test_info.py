"""`info` describes a corpus from its manifest and index."""

import numpy as np
import pytest

from support.corpora import make_documents, write_corpus
from tokenfeed.shards import Corpus
from tokenfeed.tools.cli.lengths import measure_lengths
from tokenfeed.tools.cli.printing import percent, size


def test_counts_lengths_and_inputs_are_those_of_the_documents(command, records, texts):
    facts, lengths = command("info web --json"), np.array([len(ids) for ids in Corpus("web")])
    assert (facts["documents"], facts["tokens"]) == (803, lengths.sum())
    assert facts["bytes"] == sum(path.stat().st_size for path in texts.folder.glob("web/shards/*.tar"))
    assert facts["inputs"] == [
        {"name": name, "size": (texts.folder / name).stat().st_size}
        for name in ("a.txt", "b.jsonl", "c.jsonl.gz", "d.txt")
    ]
    counts = facts["records"]
    assert (counts["read"], counts["stored"], sum(counts["skipped"].values())) == (847, 803, 44)

    found = facts["lengths"]
    assert (found["exact"], found["min"], found["max"]) == (True, lengths.min(), lengths.max())
    assert found["percentiles"] == {
        str(number): np.percentile(lengths, number, method="inverted_cdf")
        for number in (1, 10, 25, 50, 75, 90, 99)
    }
    assert sum(each["documents"] for each in found["histogram"]) == pytest.approx(1)
    for each in found["histogram"]:
        inside = lengths[(each["shortest"] <= lengths) & (lengths <= each["longest"])]
        assert each["documents"] == pytest.approx(len(inside) / len(lengths))
        assert each["tokens"] == pytest.approx(inside.sum() / lengths.sum())


def test_the_report_names_the_tokenizer_the_inputs_and_each_reason_for_a_skip(command, records):
    lines = [" ".join(line.split()) for line in command("info web").splitlines()]
    assert {"documents 803", "read 847", "stored 803", "skipped 44"} <= set(lines)
    for reason, count in command("info web --json")["records"]["skipped"].items():
        assert f"{reason} {count}" in lines
    assert [line.split()[-1] for line in lines[-4:]] == ["a.txt", "b.jsonl", "c.jsonl.gz", "d.txt"]
    assert any(line.startswith("tokenizer") and "700 ids" in line for line in lines)


def test_the_histogram_is_drawn_to_scale_with_its_empty_bins(command, tmp_path):
    write_corpus(tmp_path, make_documents([1, 1, 1, 5]))
    assert [line.split() for line in command("info", tmp_path).split("\n\n")[2].splitlines()[1:]] == [
        ["1", "75.0%", "█" * 18, "37.5%", "█" * 9],
        ["2", "0.0%", "0.0%"],
        ["4", "0.0%", "0.0%"],
        ["8", "25.0%", "█" * 6, "62.5%", "█" * 15],
    ]


def test_lengths_of_many_shards_are_estimated_from_a_few_even_when_inputs_alternate(tmp_path):
    corpus = write_corpus(tmp_path, make_documents(([4] * 16 + [64]) * 60), shard_blocks=1)
    lengths = measure_lengths(corpus, most_shards=24)
    assert not lengths.exact and lengths.shards_read <= 24
    shortest, *_, longest = lengths.histogram()
    assert shortest.documents == pytest.approx(16 / 17, abs=0.03)
    assert longest.tokens == pytest.approx(0.5, abs=0.1)


def test_rounding_never_hides_a_small_share_or_a_small_loss():
    assert [percent(each) for each in (0, 1e-6, 0.5, 0.99999, 1)] == [
        "0.0%",
        "<0.1%",
        "50.0%",
        ">99.9%",
        "100.0%",
    ]
    assert [size(each) for each in (999, 1000, 999_999, 5e15)] == [
        "999 bytes",
        "1.0 kB",
        "1.0 MB",
        "5,000.0 TB",
    ]
