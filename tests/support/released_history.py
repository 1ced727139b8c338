"""A run that was edited between its jobs, with the corpus whose past it needs.

`PYTHONPATH=tests python -m support.released_history NAME` stores them in that folder of tests/fixtures/.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from support.building import make_texts
from support.released import FIXTURES, describe_rest
from support.vocabularies import make_llama
from tokenfeed import Concat, Corpus, Mix, Pack, TokenStream, build


def describe_run(stream, state):
    """What the run has consumed of each source, and its batches from the state on."""
    consumed = [[each.name, each.tokens] for each in stream.consumed(state)]
    return {"consumed": consumed, "rest": describe_rest(stream.loader())}


def write(folder):
    web, state = folder / "web", None

    def add(first, **options):
        texts = enumerate(make_texts(40, seed=first), first)
        records = [{"text": text, "lang": "de" if at % 4 else "en", "score": at % 3} for at, text in texts]
        return build(records, web, tokenizer=make_llama(), **options)

    def job(source, layout):
        loader = TokenStream(source, layout, on_change="fork").loader()
        if state:
            loader.load_state_dict(state)
        list(loader.steps(6))
        return loader.state_dict()

    state = job(add(0, keep=["lang", "score"]).select("score > 0", exclude=[5]), Pack(64, batch_size=2))
    state = job(add(100, append=True).repeat([0.5, 2] * 40).split(0.2)[0], Concat(32, batch_size=3))
    build(Corpus(web).select(exclude=[1, 41]), web, overwrite=True)
    even, good = Corpus(web).resample("lang", temperature=3).named("even"), Corpus(web).repeat("score * 1.5")
    state = job(
        Mix({even: 3, good: 1}, to={even: 1, good: 1}, tokens=60_000).scaled(0.5), Pack(16, batch_size=40)
    )
    record = {
        "folder": str(folder),
        "state": state,
        "run": describe_run(TokenStream.from_state(state), state),
    }
    (folder / "run.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        shutil.copytree(scratch, FIXTURES / sys.argv[1] / "history")
