"""Records with classes and tags, and corpora of them."""

import random

from support.building import make_texts
from support.vocabularies import resolved
from tokenfeed.tools import build

TOPICS = ["sport", "économie", "art", "science and more"]
TAGS = ["O", "B-LOC", "I-LOC", "B-PER"]
WORDS = ["The", "Timbuktu", "größer", "数据", "🙂", "don't", "42", ",", "New York", " led", "unbelievably"]


def topic_records(count, seed=0):
    """Each has a text, a second text, and a label of every type."""
    chance = random.Random(seed)
    return [
        {
            "text": text,
            "other": other,
            "label": chance.choice(TOPICS),
            "labels": chance.sample(TOPICS, chance.randint(0, 3)),
            "score": chance.uniform(-200, 5),
        }
        for text, other in zip(make_texts(count, seed), make_texts(count, seed + 1), strict=True)
    ]


def tag_records(count, seed=0):
    chance = random.Random(seed)
    sizes = (chance.randint(1, 14) for _ in range(count))
    return [{"text": chance.choices(WORDS, k=size), "label": chance.choices(TAGS, k=size)} for size in sizes]


def make(inputs, out, family="trained", kind="classify", **options):
    return build(inputs, out, tokenizer=resolved(family), kind=kind, **{"workers": 1} | options)


def with_labels(*labels):
    return [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]


def stored_labels(corpus):
    return [corpus.columns(number)["label"] for number in range(len(corpus))]
