"""From what the user named to checked token files."""

import glob
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.storage.store import Location
from ...shards.storage.urls import is_url, without_credentials
from .flat import FlatFile
from .megatron import MegatronFile
from .token_file import TokenFile

_EXTENSIONS = (".bin", ".idx", ".npy")


def find_token_files(inputs: Location | Iterable[Location]) -> list[Path]:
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


def open_token_file(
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
