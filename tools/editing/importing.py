"""Making a corpus from ids that another tool wrote."""

import contextlib
import dataclasses
import glob
import itertools
import operator
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...shards import Corpus, DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import owner_of, starts_of
from ...shards.format.documents import Documents, hashes_of
from ...shards.format.manifest import Counts, Input, Manifest, Provenance, digest
from ...shards.format.tokenizer import TokenizerInfo
from ...shards.format.writer import Schema, ShardWriter
from ...shards.storage.opening import open_store
from ...shards.storage.store import Location, Store
from ...shards.storage.urls import is_url, without_credentials
from ..building.comparing import changed_inputs, tokenizer_change
from ..building.destination import Content, Destination, publish, write_once
from ..building.tally import Tallies
from ..declaring import require_switches
from ..progress import show_progress
from ..records.encoder import EMPTY
from ..tokenizing import ResolvedTokenizer, resolve_tokenizer
from ..tokenizing.tokens import Tokens
from .flat import DTYPES, FlatFile
from .megatron import MegatronFile
from .token_file import TokenFile

_EXTENSIONS = (".bin", ".idx", ".npy")


def import_tokens(
    inputs: Location | Iterable[Location],
    out: Location,
    *,
    tokenizer: Any,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    allow_no_eos: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Corpus:
    """Store the ids of Megatron or flat token files as a corpus. No token is added, changed or left out.

    Args:
        inputs: Local files (.bin or .npy), folders, patterns or Megatron prefixes.
        out: The folder or URL of the corpus.
        tokenizer: The tokenizer that made the ids, given as to `build`.
        dtype: The type of the ids, for files that do not state it. nanoGPT writes uint16.
        eos_id: A flat file is split into documents after each of these. The default is the tokenizer's EOS.
        allow_no_eos: Whether to store a flat file that has no EOS at all, as one document. By default it is
            refused, since the usual cause is that another id ends its documents.
        overwrite: Whether to replace a corpus at `out`, once the new one is complete.
        storage_options: For fsspec, if `out` is a URL.

    Returns:
        The corpus. If `out` holds these very documents already, nothing is written.

    Raises:
        DataError: A file is missing or cut, has no EOS, or holds an id that the tokenizer lacks.
        UsageError: `dtype` or `eos_id` is needed or cannot work, or `out` holds another corpus.

    Examples:
        >>> import numpy as np
        >>> from tokenfeed.tools import import_tokens
        >>> np.array([15496, 995, 50256, 10248, 50256], np.uint16).tofile("train.bin")
        >>> corpus = import_tokens("train.bin", "ids/", tokenizer="openai-community/gpt2", dtype="uint16")
        >>> [ids.tolist() for ids in corpus]
        [[15496, 995, 50256], [10248, 50256]]
    """
    require_switches(allow_no_eos=allow_no_eos, overwrite=overwrite)
    type_name = _type_name(dtype)
    paths = _find_token_files(inputs)
    store = open_store(out, storage_options)
    resolved = resolve_tokenizer(tokenizer)
    eos_id = _checked_eos_id(eos_id, resolved.info)
    with _reading():
        files = [
            _open_token_file(path, type_name, eos_id, resolved.info.size, allow_no_eos) for path in paths
        ]
    if not any(file.count for file in files):
        raise DataError(f"There are no tokens in {paths[0]} or any other input. Check the inputs.")

    schema, destination = Schema(resolved.info), Destination(store)
    options = {"imported": True, "eos_id": eos_id}

    def finished(waited: bool) -> Corpus | None:
        same = destination.already_built(
            lambda old: _difference(store, old, files, resolved), overwrite=overwrite, waited=waited
        )
        return Corpus(out, storage_options=storage_options) if same else None

    def write() -> Corpus:
        writer = ShardWriter(store, schema)
        counts = _store_documents(files, resolved, writer)
        shards = writer.close()
        provenance = Provenance(inputs=_inputs(files), options=options, counts=counts)
        content = Content(schema=schema, tokenizer_json=resolved.json, shards=shards, provenance=provenance)
        publish({destination: content})
        return Corpus(out, storage_options=storage_options)

    work = digest(repr([resolved.info.digest, options, _inputs(files)]).encode())
    return write_once([destination], work, finished, write)


def _difference(
    store: Store, manifest: Manifest, files: Sequence[TokenFile], tokenizer: ResolvedTokenizer
) -> str | None:
    """How the corpus in `store` differs from the one that these files would make, or None if it does not."""
    if [each.size for each in manifest.provenance.inputs] != [file.size for file in files]:
        return "its inputs had other sizes"
    if change := tokenizer_change(store, manifest, tokenizer):
        return f"it {change}"
    tallies = Tallies()
    _store_documents(files, tokenizer, tallies)
    changed = changed_inputs(store, manifest, [tallies[at] for at in range(len(files))])
    return f"it has other documents than {files[changed[0]].path}" if changed else None


def _find_token_files(inputs: Location | Iterable[Location]) -> list[Path]:
    """The files that hold the ids. Arguments keep their order, and what each stands for is sorted."""
    locations = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not locations:
        raise UsageError("There are no inputs. Name at least one file, folder, pattern or Megatron prefix.")
    named: set[Path] = set()
    files: dict[Path, Path] = {}
    for location in locations:
        for path in _matches(os.fspath(location)):
            if path.resolve() in named:
                warnings.warn(f"Named more than once, and read once: {path}.", stacklevel=3)
            named.add(path.resolve())
            data = path.with_suffix(".bin") if path.suffix == ".idx" else path
            files.setdefault(data.resolve(), data)
    return list(files.values())


def _matches(location: str) -> list[Path]:
    if is_url(location):
        raise UsageError(f"{without_credentials(location)} is a URL. Copy the token files to a disk first.")
    path = os.path.expanduser(location)
    if os.path.isfile(path):
        return [Path(path)]
    if os.path.isfile(f"{path}.idx") or os.path.isfile(f"{path}.bin"):
        return [Path(f"{path}.bin")]
    if os.path.isdir(path):
        inside = glob.glob(os.path.join(glob.escape(path), "**", "*"), recursive=True)
        found = [name for name in inside if name.endswith(_EXTENSIONS)]
    else:
        found = glob.glob(path, recursive=True)
    files = [Path(name) for name in sorted(found) if not os.path.isdir(name)]
    if not files:
        raise DataError(f"There is no .bin, .idx or .npy file at {location}. Check the path.")
    return files


def _open_token_file(
    path: Path, dtype: str | None, eos_id: int | None, vocabulary: int, allow_no_eos: bool
) -> TokenFile:
    index = path.with_suffix(".idx")
    file: TokenFile
    if path.suffix == ".bin" and os.path.lexists(index):
        file = MegatronFile(path, index)
    elif eos_id is None:
        raise UsageError(f"{path} is split at each EOS, and the tokenizer has none. Pass {option('eos_id')}.")
    else:
        file = FlatFile(path, dtype, eos_id, vocabulary, allow_no_eos)
    if dtype not in (None, file.dtype.name):
        finding = f"{path} says that its ids are {file.dtype.name}, not {dtype}"
        raise UsageError(f"{finding}. Leave out {option('dtype')}.")
    return file


def _type_name(dtype: DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        # A big-endian type has no plain name, so it is refused and not read the wrong way round.
        if (name := str(np.dtype(dtype))) in DTYPES:
            return name
    raise UsageError(f"{option('dtype')} must be one of {', '.join(DTYPES)}, not {dtype!r}.")


def _checked_eos_id(eos_id: int | None, tokenizer: TokenizerInfo) -> int | None:
    if eos_id is None:
        return tokenizer.eos_id
    if not isinstance(eos_id, int | np.integer) or not 0 <= eos_id < tokenizer.size:
        raise UsageError(f"{option('eos_id')} must be from 0 to {tokenizer.size - 1:,}, not {eos_id!r}.")
    return operator.index(eos_id)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        name = error.filename or "An input"
        raise DataError(f"{name} cannot be read: {error.strerror or error}. Check the file.") from None


def _store_documents(
    files: Sequence[TokenFile], tokenizer: ResolvedTokenizer, writer: ShardWriter | Tallies
) -> Counts:
    read = stored = 0
    noted: Counter[str] = Counter()
    total = sum(file.count * file.dtype.itemsize for file in files)
    with show_progress("Importing", total) as advance, _reading():
        for source, file in enumerate(files):
            before = 0
            for tokens in file.documents():
                _refuse_unknown_ids(file.path, tokens, before, tokenizer.info)
                documents = _as_documents(tokens, source, before, tokenizer)
                writer.add(documents)
                before += len(tokens.lengths)
                stored += len(documents)
                advance(tokens.ids.nbytes)
            read += before
            noted += file.noted
    skipped = {EMPTY: read - stored} if read > stored else {}
    return Counts(read=read, stored=stored, skipped=skipped, noted=dict(sorted(noted.items())))


def _refuse_unknown_ids(path: Path, tokens: Tokens, before: int, tokenizer: TokenizerInfo) -> None:
    ids = tokens.ids
    if ids.min(initial=0) < 0 or int(ids.max(initial=0)) >= tokenizer.size:
        at = int(((ids < 0) | (ids.astype(np.uint64) >= tokenizer.size)).argmax())
        document = before + 1 + int(owner_of(starts_of(tokens.lengths), at))
        raise DataError(
            f"{path} document {document:,}: the id {ids[at]} is not in {tokenizer.name}, whose ids are "
            f"0 to {tokenizer.size - 1:,}. Give the tokenizer that made the ids, and check any "
            f"{option('dtype')}."
        )


def _as_documents(tokens: Tokens, source: int, before: int, tokenizer: ResolvedTokenizer) -> Documents:
    """The documents that are not empty. `before` is the number that the file has given so far."""
    filled = np.flatnonzero(tokens.lengths)
    ids, lengths = tokens.ids.astype(tokenizer.info.dtype, copy=False), tokens.lengths[filled]
    documents = tokenizer.wrapping.documents(ids, lengths, source, before + 1 + filled)
    wide, bounds = ids.astype("<u4"), itertools.pairwise(documents.starts.tolist())
    hashes = hashes_of(wide[start:stop].tobytes() for start, stop in bounds)
    return dataclasses.replace(documents, hashes=hashes)


def _inputs(files: Sequence[TokenFile]) -> list[Input]:
    """The files' entries, without their common folder, so that the manifest is the same on every machine."""
    paths = [os.path.abspath(file.path) for file in files]
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [os.fsencode(os.path.relpath(path, root)).decode(errors="backslashreplace") for path in paths]
    return [Input(name=name, size=file.size) for name, file in zip(names, files, strict=True)]
