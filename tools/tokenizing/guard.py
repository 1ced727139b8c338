"""Choosing an engine, and holding a fast one to the reference's ids."""

import contextlib
import functools
import importlib
import threading
import unicodedata
from collections.abc import Callable

import msgspec
import numpy as np

from ...shards import TokenfeedError
from ...shards.arrays import Ints, owner_of, starts_of
from .fast import FAST_ENGINES, offsets_of, probe_texts, token_sizes
from .libraries import LibraryEngine, library_engine
from .reference import REFERENCE, Reference, in_stretches
from .resolve import ResolvedTokenizer
from .seams import LONGEST_TEXT, NoSeamsError, Seams
from .searching import CharacterSet, disputed, rename_specials
from .tokens import Engine, Located, Tokens, interleave, join, pick, sizes_of
from .word_cache import WORD_CACHE, WordCache

# The reference is over 100 times slower, so checking even this little takes noticeable time.
_CHECK_ONE_IN = 2048
_LEAST_CHECKED = 256
_MOST_CHECKED = 1 << 16
# The most characters of one text that a fast engine is given at once.
_LONGEST = 1 << 22


class EngineMismatchError(TokenfeedError):
    """A fast engine gave other ids than the reference. All that it has made is suspect."""


class Guarded:
    """Gives the reference's ids, made by the first fast engine that passes the probes.

    With `parse` false, special tokens are renamed, so no text can spell them. `aliases` has the new names.
    With `offsets`, it is for `locate`, and takes a fast engine only if the ids tell where each token lies.
    """

    def __init__(self, tokenizer: ResolvedTokenizer, *, parse: bool, fast: bool, offsets: bool) -> None:
        # Wrapping is added afterwards, and a post-processor would also trim the offsets.
        config = msgspec.json.decode(tokenizer.json) | {"post_processor": None}
        added = [token["content"] for token in config["added_tokens"]]
        self.aliases = {} if parse else rename_specials(config, tokenizer.specials)
        json = "" if config["model"]["type"] == "Unigram" else msgspec.json.encode(config).decode()
        self.reference = Reference(json or config)
        self.name = REFERENCE
        self._fast: Engine | None = None
        self._lock = threading.Lock()
        self._disputed: CharacterSet | None = None
        self._longest = _LONGEST
        self._sizes = token_sizes(config) if fast and offsets else None
        self._composes = config["normalizer"] is not None
        fast = fast and (self._sizes is not None or not offsets)
        makers: dict[str, Callable[[], Engine]] = {}
        if fast and config["model"]["type"] == "BPE":
            self._disputed = disputed(normalizes=config["normalizer"] is not None)
            makers = {name: functools.partial(make, json) for name, make in FAST_ENGINES.items()}
        elif fast:
            with contextlib.suppress(NoSeamsError):
                seams = Seams(self.reference.tokenizer, config, set(self.aliases.values()))
                makers = {WORD_CACHE: functools.partial(WordCache, self.reference, seams)}
                # The cache makes a Python object of every word that it is given.
                self._longest = LONGEST_TEXT // 2
        # Chats, which need offsets, are the only texts that spell the new names of special tokens.
        probes = probe_texts(added) + (probe_texts([*self.aliases.values()]) if offsets else [])
        for name, make in makers.items():
            if self._try(make, list(dict.fromkeys(probes))):
                self.name = name
                break

    def _try(self, make: Callable[[], Engine], probes: list[str]) -> bool:
        """Adopt a fast engine if it loads, and gives the reference's ids for all the probes."""
        try:
            self._fast = make()
            self._fast(["An engine that refuses plain text is of no use."])
            if self._agree_on(probes):
                return True
        except Exception:  # Not installed, or not for this tokenizer: each engine says so in its own way.
            pass
        self._fast = None
        return False

    def encode(self, texts: list[str], sizes: Ints) -> Tokens:
        """The texts hold no lone surrogate, and `sizes` are their lengths. Raises `EngineMismatchError`."""
        if self._fast is None or not texts:
            return self.reference(texts)
        if sizes.max() <= self._longest:
            return self._checked(texts, sizes)
        return in_stretches(self._checked, self.reference.tokenizer, texts, sizes, self._longest)

    def locate(self, texts: list[str]) -> list[Located]:
        """`Reference.with_offsets` of each text. Raises `EngineMismatchError`."""
        if self._fast is None or self._sizes is None or not texts:
            return list(map(self.reference.with_offsets, texts))
        ids, lengths = self.encode(texts, sizes_of(texts))
        located = []
        for text, text_ids in zip(texts, np.split(ids, lengths.cumsum()[:-1]), strict=True):
            changed = self._composes and not unicodedata.is_normalized("NFC", text)
            offsets = None if changed else offsets_of(text, self._sizes.take(text_ids))
            located.append(self.reference.with_offsets(text) if offsets is None else (text_ids, offsets))
        return located

    def _checked(self, texts: list[str], sizes: Ints | None = None) -> Tokens:
        tokens = self._route(texts, self.reference)
        if not self._sample_matches(texts, sizes_of(texts) if sizes is None else sizes, tokens):
            raise EngineMismatchError(f"{self.name} gave other ids than {REFERENCE} on a sample of the text.")
        return tokens

    def _route(self, texts: list[str], reference: Engine) -> Tokens:
        """A text with a character on which engines may disagree goes to the reference."""
        if self._disputed is None or not (unsure := self._disputed.found_in(texts)).any():
            return self._encode_fast(texts, reference)
        fast = self._encode_fast(pick(texts, ~unsure), reference)
        return interleave(unsure, reference(pick(texts, unsure)), fast)

    def _encode_fast(self, texts: list[str], reference: Engine) -> Tokens:
        """A text that the engine refuses, as for a byte that the vocabulary lacks, goes to the reference."""
        assert self._fast is not None
        # The lock is needed because an engine raises if two threads call it at once.
        with self._lock, contextlib.suppress(Exception):
            return self._fast(texts)
        if len(texts) <= 1:
            return reference(texts)
        half = len(texts) // 2
        return join([self._encode_fast(some, reference) for some in (texts[:half], texts[half:])])

    def _agree_on(self, texts: list[str]) -> bool:
        return self._route(texts, self.reference.one_by_one).same_as(self.reference.one_by_one(texts))

    def _sample_matches(self, texts: list[str], sizes: Ints, tokens: Tokens) -> bool:
        """Compare a stretch of the texts with the reference. Which one depends on the texts alone."""
        starts = starts_of(sizes + 1)
        total = int(starts[-1])
        size = min(max(total // _CHECK_ONE_IN, _LEAST_CHECKED), _MOST_CHECKED)
        at = (total + len(texts)) * 0x9E3779B97F4A7C15 % 2**61 % max(total - size, 1)
        first = int(owner_of(starts, at))
        stop = int(owner_of(starts, starts[first] + size))
        if stop == first:
            # The text is longer than the sample may be, so both engines encode a slice of it.
            at -= int(starts[first])
            return self._agree_on([texts[first][at : at + size]])
        skip, lengths = tokens.lengths[:first].sum(), tokens.lengths[first:stop]
        made = Tokens(tokens.ids[skip : skip + lengths.sum()], lengths)
        return made.same_as(self.reference.one_by_one(texts[first:stop]))


Loaded = Guarded | LibraryEngine
_loaded: dict[tuple[object, ...], Loaded] = {}
_KEPT = 4


def load_engine(tokenizer: ResolvedTokenizer, *, parse: bool, fast: bool, offsets: bool = False) -> Loaded:
    """The engine for a tokenizer, made once in a process."""
    key = (tokenizer.info.digest, parse, fast, offsets and fast)
    engine = _loaded.get(key)
    if engine is None:
        for old in list(_loaded)[: 1 - _KEPT]:
            _loaded.pop(old, None)
        if tokenizer.library:
            engine = _loaded[key] = library_engine(tokenizer.library, tokenizer.specials, parse)
        else:
            engine = _loaded[key] = Guarded(tokenizer, parse=parse, fast=fast, offsets=offsets)
    return engine


def missing_engines(tokenizer: ResolvedTokenizer) -> list[str]:
    """The fast engines that might take this tokenizer, and are not installed or do not load."""
    missing = [name for name in FAST_ENGINES if not _imports(name)]
    return missing if missing and not tokenizer.library and b'"model":{"type":"BPE"' in tokenizer.json else []


def _imports(name: str) -> bool:
    try:
        importlib.import_module(name)
    except Exception:  # A broken install can raise anything.
        return False
    return True
