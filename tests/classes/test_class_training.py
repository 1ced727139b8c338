"""Tiny real models learn each job through Trainer, and in the examples."""

import json
import random
import re

import numpy as np
import pytest
import transformers

from support.building import as_lines, save
from support.families import tiny_config, tiny_model
from support.hf_trainer import make_trainer
from support.labelled import make
from support.scripts import run_example
from support.vocabularies import loaded
from tokenfeed.stream import Bucket, TokenStream, in_input_order

pytestmark = pytest.mark.heavy

CUES = {"text": "A", "width": "B", "lines": "C"}
SMALL = {"pad_token_id": 0, "initializer_range": 0.02, "hidden_size": 32, "num_hidden_layers": 1}


def cued_records(count, seed):
    """A record's labels follow from which cues it holds."""
    chance, records = random.Random(seed), []
    for _ in range(count):
        cue, words = chance.choice(list(CUES)), chance.choices(["the", "of", "to"], k=chance.randint(1, 20))
        words.insert(chance.randint(0, len(words)), cue)
        label = CUES[cue]
        records.append(
            {
                "text": " ".join(["a", *words]),
                "label": label,
                "labels": sorted({label, "A"}),
                "score": "ABC".index(label),
            }
            | {"tokens": words, "ner_tags": [CUES.get(word, "O") for word in words]}
        )
    return records


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Training and validation records, and the folder of a tiny BERT with no head."""
    folder = tmp_path_factory.mktemp("cues")
    loaded("trained").save_pretrained(folder / "model")
    transformers.set_seed(0)
    steady = {"initializer_range": 0.15, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    transformers.BertModel(tiny_config("bert", **SMALL | steady)).save_pretrained(folder / "model")
    train, valid = (
        save(folder / f"{n}.jsonl", as_lines(map(json.dumps, cued_records(n, n)))) for n in (192, 37)
    )
    return [train, "--valid", valid, "--model", folder / "model", "--max-len", 64, "--learning-rate", 0.005]


def test_the_classification_example_learns_through_trainer(files):
    printed = run_example("classify", *files, "--epochs", 20)
    assert "accuracy: 100.0%" in printed
    assert re.findall(r"line (\d): (\w)", printed) == [
        (str(n), each["label"]) for n, each in enumerate(cued_records(3, 37), 1)
    ]


def test_the_plain_loop_learns_with_each_batching_and_pads_least_with_buckets(files):
    printed = run_example("classify", *files, "--epochs", 20, "--compare")
    rows = re.findall(r"(?m)^(\w+) +([\d.]+)% +[\d.]+ +([\d.]+)%$", printed)
    assert [(name, accuracy) for name, _, accuracy in rows] == [
        (name, "100.0") for name in ("fixed", "unsorted", "bucketed")
    ]
    assert float(rows[0][1]) > float(rows[1][1]) > float(rows[2][1])
    assert len(re.findall(r"bucketing saves \d+% of the padding and -?\d+% of the time", printed)) == 2


@pytest.mark.parametrize("flags", [[], ["--pack"]], ids=["padded", "packed"])
def test_the_tagging_example_learns_through_trainer(files, flags):
    printed = run_example("tag", *files, "--epochs", 5, *flags)
    assert "words tagged right: 100.0%" in printed
    assert f"line 1: {' '.join(cued_records(1, 37)[0]['ner_tags'])}\n" in printed


@pytest.mark.parametrize("options", [{"label": "labels"}, {"label": "score", "regression": True}], ids=str)
def test_a_decoder_learns_several_labels_and_numbers_from_batches_with_gaps(tmp_path, options):
    records = cued_records(150, 0)
    corpus = make([*records, {"text": "no label"}], tmp_path / "corpus", **options)
    stream = TokenStream(corpus, Bucket(32, batch_size=16, pad_to_multiple_of=32))
    model = tiny_model("llama", "SequenceClassification", **SMALL, num_labels=len(corpus.label_names or "1"))
    trainer = make_trainer(
        tmp_path, model, stream, optim="adamw_torch", learning_rate=0.005, num_train_epochs=10
    )
    assert np.isfinite(trainer.run().losses).all()
    found = [result.value for result in in_input_order(stream, trainer.predict(stream))][:-1]
    if "regression" in options:
        assert [round(value.item()) for value in found] == [each["score"] for each in records]
    else:
        assert [np.array(corpus.label_names)[value > 0].tolist() for value in found] == [
            each["labels"] for each in records
        ]
