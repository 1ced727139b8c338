"""The corpora and loader states in tests/fixtures/, which every later version must open.

When the format or the plan gets a new version, `PYTHONPATH=tests python -m support.released NAME` adds a
folder. A released folder never changes.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from support.batches import plain
from support.corpora import make_documents, varied_lengths, write_corpus
from support.vocabularies import CODE, make_llama
from tokenfeed.shards import Corpus
from tokenfeed.stream import Bucket, CausalLM, Concat, MaskedLM, Mix, Pack, Pad, TokenStream
from tokenfeed.tools import build

FIXTURES = Path(__file__).parents[1] / "fixtures"
CORPORA = ["many-buffers", "few-documents", "chat"]
STREAMS = {
    "pack": lambda at: TokenStream(at / "many-buffers", Pack(8, batch_size=3), objective=CausalLM(), seed=1),
    "concat": lambda at: TokenStream(
        at / "many-buffers", Concat(16, batch_size=2, isolate=False), objective=CausalLM(shift=True), lanes=3
    ),
    "masked": lambda at: TokenStream(at / "many-buffers", Bucket(16, max_tokens=64), objective=MaskedLM()),
    "stages": lambda at: TokenStream(
        [
            Mix({at / "many-buffers": 0.9, at / "few-documents": 0.1}, tokens=600),
            Mix({at / "many-buffers": 1, at / "few-documents": 1}, tokens=900),
        ],
        Pad(16, batch_size=4),
        objective=None,
    ),
    "chat": lambda at: TokenStream(at / "chat", Pack(128, batch_size=2)),
}


def checksum(values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def describe_corpus(corpus):
    return {
        "fingerprint": corpus.fingerprint,
        "documents": checksum([ids.tolist() for ids in corpus]),
        "origins": checksum([corpus.origin(number) for number in range(len(corpus))]),
    }


def describe_rest(loader):
    """The batches from a loader's place to the end of its epoch."""
    batches = [plain(batch) for batch in loader]
    return {"batches": len(batches), "first": batches[0]["pieces"], "all": checksum(batches)}


def write(folder):
    folder.mkdir()
    small = {"block_tokens": 32, "shard_blocks": 256, "mask_id": 999}
    write_corpus(folder / "many-buffers", make_documents(varied_lengths(800, 45)), **small)
    write_corpus(folder / "few-documents", make_documents([3, 70, 1, 32, 33], salt=5), **small)
    words = sorted(set(CODE.split()))
    chats = [
        {"messages": [{"role": "user", "content": f"Say {word}."}, {"role": "assistant", "content": word}]}
        for word in words[::9][:60]
    ]
    build(chats, folder / "chat", tokenizer=make_llama(), kind="chat")

    record = {name: describe_corpus(Corpus(folder / name)) for name in CORPORA}
    record["states"] = {}
    for name, make in STREAMS.items():
        loader = make(folder).loader()
        loader.set_epoch(0 if name == "stages" else 2)
        list(loader.steps(len(loader) // 2))
        state = loader.state_dict()
        loader.seek(loader.position)
        record["states"][name] = {"state": state, "rest": describe_rest(loader)}
    (folder / "expected.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    # A state records where its corpora were, which should not be anybody's checkout.
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch, "data"))
        shutil.copytree(Path(scratch, "data"), FIXTURES / sys.argv[1])
