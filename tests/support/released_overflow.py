"""Runs on labelled records that the second release truncated or dropped, whether or not it was told to.

Under that release, `PYTHONPATH=tests python -m support.released_overflow` wrote the corpora and the states.
They never change.
"""

import itertools
import json

from support.chats import byte_tokenizer
from support.released import FIXTURES, describe_rest
from tokenfeed.stream import Bucket, Mix, TokenStream
from tokenfeed.tools import build

FOLDER = FIXTURES / "release-2" / "overflow"
#: For each kind, what that release did with a long record by default.
OLD_DEFAULTS = {"classify": "truncate", "seq2seq": "truncate", "preference": "drop"}
FORMS = ["corpus", "forked mixture"]


def records(kind, count=120):
    """Texts of 2 to 61 bytes, which are as many tokens under `byte_tokenizer`."""
    for number in range(count):
        text, other = f"{number % 10}" + "a" * (1 + number * 7 % 60), "b" * (1 + number * 11 % 40)
        yield {
            "classify": {"text": text, "label": number % 3},
            "seq2seq": {"text": text, "target": other},
            "preference": {"prompt": text, "chosen": " yes", "rejected": f" {other}"},
        }[kind]


def make_stream(kind, form, **overflow):
    layout, options = Bucket(48, batch_size=4, **overflow), {"seed": 3, "plan_version": 2}
    if form == "corpus":
        return TokenStream(FOLDER / kind, layout, **options)
    stream = TokenStream(Mix({FOLDER / kind: 1}, tokens=5000), layout, **options)
    return stream.fork(4, layout=Bucket(56, batch_size=3, **overflow))


def pin(stream):
    whole, loader = describe_rest(stream.loader()), stream.loader()
    loader.set_epoch(0)
    loader.seek(6)
    return {"whole": whole, "state": loader.state_dict(), "rest": describe_rest(loader)}


if __name__ == "__main__":
    pins = {}
    for kind in OLD_DEFAULTS:
        build(list(records(kind)), FOLDER / kind, tokenizer=byte_tokenizer(), kind=kind, workers=1)
    for kind, form in itertools.product(OLD_DEFAULTS, FORMS):
        pins[f"{kind} {form} implied"] = pin(make_stream(kind, form))
        pins[f"{kind} {form} spelled"] = pin(make_stream(kind, form, overflow=OLD_DEFAULTS[kind]))
    (FOLDER / "runs.json").write_text(json.dumps(pins) + "\n")
