"""Writing a corpus in Megatron's format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.corpus import query_of, reader_of
from ...shards.scan import scan
from ...shards.storage.store import Location, whole_file
from ...shards.storage.urls import is_url, without_credentials
from ..declaring import require_switches
from ..progress import show_progress
from .megatron import IndexWriter, id_type


def export_megatron(
    corpus: Corpus | Location,
    out: Location,
    *,
    ids_only: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Write a corpus as Megatron's .bin and .idx files, with one sequence for each document, in order.

    The files appear only once they are whole.

    Args:
        corpus: A `Corpus` or a view, or a corpus's folder or URL.
        out: A local path, to which ".bin" and ".idx" are added.
        ids_only: Whether to export a corpus that has a loss mask, labels or other columns for training.
            Megatron's files hold only ids, so a model that is trained on them learns every token.
        overwrite: Whether to replace those files if they exist.
        storage_options: For fsspec, if `corpus` is a URL.

    Returns:
        The prefix of the two files, which is what Megatron takes as a data path.

    Raises:
        DataError: The corpus is missing or damaged, or the files cannot be written.
        UsageError: `out` is a URL or a folder, one of the files exists and `overwrite` is not set, or
            columns would be lost and `ids_only` is not set.

    Examples:
        >>> from tokenfeed.tools import export_megatron
        >>> prefix = export_megatron("corpus/", "megatron/web")
        >>> sorted(path.name for path in prefix.parent.iterdir())
        ['web.bin', 'web.idx']
    """
    require_switches(ids_only=ids_only, overwrite=overwrite)
    prefix = _prefix(os.fspath(out))
    data_path, index_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    for path in (data_path, index_path):
        if os.path.isdir(path) or (os.path.lexists(path) and not overwrite):
            step = f"Pass {option('overwrite', True)} to replace it"
            step = f"Give {option('out')} another prefix" if os.path.isdir(path) else step
            raise UsageError(f"{path} exists already. {step}.")
    if not isinstance(corpus, Corpus):
        corpus = Corpus(corpus, storage_options=storage_options)
    if not len(corpus):
        raise UsageError(f"No document of {corpus.url} is chosen, so there is nothing to export.")
    names = ", ".join(column.name for column in reader_of(corpus).manifest.columns)
    if names and not ids_only:
        raise UsageError(
            f"{corpus.url} has {names}, and Megatron's files hold only ids, so training on them would treat "
            "every token as plain text to learn. Train from the corpus itself with a TokenStream, or pass "
            f"{option('ids_only', True)} if that is what you want."
        )

    dtype = id_type(corpus.tokenizer.size)
    with (
        show_progress("Exporting", corpus.num_tokens * dtype.itemsize) as advance,
        whole_file(index_path) as index_file,
        whole_file(data_path) as data_file,
    ):
        index = IndexWriter(index_file, dtype, len(corpus))
        for documents in scan(query_of(corpus)):
            index.add(documents.starts)
            advance(data_file.write(np.asarray(documents.ids, dtype).tobytes()))
        # The two files get their names one after the other. The old index must never meet the new ids.
        index_file.flush()
        data_file.flush()
        index_path.unlink(missing_ok=True)
    return prefix


def _prefix(out: str) -> Path:
    if is_url(out):
        raise UsageError(f"{without_credentials(out)} is a URL. Export to a local path, then copy the files.")
    if os.path.basename(out) in ("", ".", ".."):
        example = os.path.join(out, "NAME")
        raise UsageError(f"{option('out')} is the prefix of two files, not a folder. Pass {example}.")
    path = Path(os.path.expanduser(out))
    return path.with_suffix("") if path.suffix in (".bin", ".idx") else path
