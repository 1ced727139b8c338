"""Tokenizers by hub name. What `AutoTokenizer` made of one is kept until the repository changes."""

import contextlib
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

import msgspec
import zstandard

from ...shards import DataError
from ...shards.arrays import FRAME_ERRORS, compressor
from ...shards.format.manifest import digest
from ...shards.storage.cache import user_cache
from . import auto


def load(name: str) -> dict[str, Any]:
    """`auto.load`, through the user's cache. A missing or damaged cache costs time and nothing else."""
    if "transformers" in sys.modules:
        # There is little to save, and the caller may have registered tokenizer classes of their own.
        return auto.load(name, {})
    cache = user_cache()
    versions = [importlib.metadata.version(package) for package in ("transformers", "tokenizers")]
    entry = f"tokenizers/{digest(ascii([name, *versions, Path(auto.__file__).read_bytes()]).encode())}.zst"
    with contextlib.suppress(DataError, ValueError, *FRAME_ERRORS):
        kept: dict[str, Any] = msgspec.json.decode(zstandard.decompress(cache.read(entry)))
        if _is_current(name, Path(kept["snapshot_file"])):
            return kept
    described = auto.load(name, {})
    if described.get("snapshot_file"):
        with contextlib.suppress(DataError):
            cache.write(entry, compressor().compress(msgspec.json.encode(described)))
    return described


def _is_current(name: str, snapshot_file: Path) -> bool:
    """Whether a cached file is from the repository's latest commit, which its folder is named for."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, snapshot_file.name)) == snapshot_file
    except Exception:  # `AutoTokenizer` then meets the same fault, and words it for the user.
        return False
