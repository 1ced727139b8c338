"""The parts of `make bench` that build with WordPiece, with Unigram and from conversations."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenfeed.shards import Corpus

from .building import TOKENFEED
from .data import Data
from .measuring import CORES, compare, run_command, seconds, watch_command
from .report import Table, Target
from .tally import require

_TOKENIZERS = {
    "WordPiece": "google-bert/bert-base-multilingual-cased",
    "Unigram": "FacebookAI/xlm-roberta-base",
}
#: The texts, and one document in how many is given to `tokenizers`.
_TEXTS = {"mixed": 80, "languages": 20}
_CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# This shares no factor with the four lengths that conversations have in turn.
_CHAT_STEP = 9
_MOST_RUNS = {"mixed": 2, "languages": 1, "chats": 3}
_DOCUMENTS_A_CALL = 1000


class CheckedBuild:
    """`tokenfeed build` of one text. Each run must store the ids in `wanted`, by number of the document."""

    def __init__(self, data: Data, text: str, wanted: dict[int, list[int]], *flags: str) -> None:
        self._folder, self._input, self._wanted, self._flags = data.folder, data.text(text), wanted, flags
        self.megabytes = self._input.stat().st_size / 1e6
        #: Known after a run: the engine, and the peak MB of the largest process.
        self.engine, self.peak = "", 0.0
        # This puts the input in the page cache, and the tokenizer in tokenfeed's.
        first = self._input.read_bytes().partition(b"\n")[0]
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            (small := Path(folder, "first.jsonl")).write_bytes(first)
            run_command([TOKENFEED, "build", small, "--out", Path(folder, "corpus"), *flags])

    def rate(self) -> float:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            out = Path(folder, "corpus")
            command = [TOKENFEED, "build", self._input, "--out", out, *self._flags, "--json"]
            taken, output, peak = watch_command(command)
            corpus = Corpus(out)
            wrong = [number for number, ids in self._wanted.items() if corpus[number].tolist() != ids]
        require("The documents whose ids are not Hugging Face's", wrong, [])
        self.engine, self.peak = json.loads(output)["engine"], max(self.peak, peak / 1e6)
        return self.megabytes / taken


def words(data: Data, runs: int) -> Iterator[Table | Target]:
    from transformers import AutoTokenizer

    steps = {text: 2 if data.quick else step for text, step in _TEXTS.items()}
    samples = {text: f"{text}/{step}" for text, step in steps.items()}
    sizes = {text: data.text(sample).stat().st_size / 1e6 for text, sample in samples.items()}
    counts, rows = {text: min(runs, _MOST_RUNS[text]) for text in _TEXTS}, []
    for kind, name in _TOKENIZERS.items() if runs else ():
        tokenizer = AutoTokenizer.from_pretrained(name)
        encode = tokenizer.backend_tokenizer.encode_batch
        for text, step in steps.items():
            texts = data.documents(samples[text])
            calls = [texts[at : at + _DOCUMENTS_A_CALL] for at in range(0, len(texts), _DOCUMENTS_A_CALL)]
            # A text that spells a special token is stored as text on purpose.
            wanted = {
                at * step: encoded.ids
                for at, encoded in enumerate(encode(texts))
                if not any(token in texts[at] for token in tokenizer.all_special_tokens)
            }
            build = CheckedBuild(data, text, wanted, "--tokenizer", name)

            def reference(calls=calls, encode=encode, size=sizes[text]) -> float:
                return size / seconds(lambda: [len(encode(call)) for call in calls])

            ours, theirs = compare({"ours": build.rate, "theirs": reference}, counts[text]).values()
            rows.append(
                [f"{kind} ({build.engine})", text, build.megabytes, ours, theirs, ours / theirs, build.peak]
            )
            if text == "mixed":
                yield Target(
                    f"build with {kind}, to `tokenizers.encode_batch`", ours / theirs, "at least", 10
                )
    if runs:
        yield Table(
            f"Building with multilingual BERT and XLM-R on {CORES} cores, in MB a second",
            ["tokenizer", "text", "input MB", "`tokenfeed build`", "`encode_batch`", "ratio", "peak MB"],
            rows,
            f"Runs: {counts['mixed']} of the mixed text, and {counts['languages']} of the languages. "
            "tokenfeed is timed as a whole command, from JSONL to shards, and its word "
            f"cache starts empty. `tokenizers` only encodes, from memory, one document in {steps['mixed']} "
            f"of the mixed text and one in {steps['languages']} of the languages. "
            "Memory is of the largest process.",
        )


def chat(data: Data, runs: int) -> Iterator[Table | Target]:
    sample = data.text(f"chats/{_CHAT_STEP}")
    if not runs:
        return
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(_CHAT_TOKENIZER)
    records = datasets.Dataset.from_list(list(map(json.loads, sample.read_bytes().splitlines())))

    def tokenize(batch: dict) -> dict:
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    def mapped(processes: int | None) -> datasets.Dataset:
        return records.map(tokenize, batched=True, num_proc=processes, remove_columns=["messages"])

    checked = enumerate(tokenize(records[::7])["input_ids"])
    wanted = {7 * at * _CHAT_STEP: ids for at, ids in checked}
    build = CheckedBuild(data, "chats", wanted, "--tokenizer", _CHAT_TOKENIZER, "--kind", "chat")
    size, runs = sample.stat().st_size / 1e6, min(runs, _MOST_RUNS["chats"])
    peers = {
        "`datasets.map`, 1 process with threads": lambda: size / seconds(lambda: mapped(None)),
        f"`datasets.map`, {CORES} processes": lambda: size / seconds(lambda: mapped(CORES)),
    }
    rates = compare({"ours": build.rate} | peers, runs)
    ours = rates.pop("ours")
    yield Table(
        f"Building conversations with SmolLM2's tokenizer on {CORES} cores",
        ["tool", "input MB", "MB a second", "tokenfeed's ratio"],
        [
            [f"`tokenfeed build --kind chat` ({build.engine})", build.megabytes, ours, ""],
            *([name, size, rate, ours / rate] for name, rate in rates.items()),
        ],
        f"Of {runs} runs. tokenfeed is timed as a whole command, from JSONL to shards with loss masks. "
        f"`datasets` maps `apply_chat_template` in batches over one conversation in {_CHAT_STEP}, from "
        "memory to memory, and makes no mask.",
    )
    fastest = max(rates.values(), key=lambda rate: rate.median)
    yield Target("chat build, to `datasets.map` with `apply_chat_template`", ours / fastest, "at least", 10)
