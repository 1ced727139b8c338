"""The outputs of a build, which are its corpus and any holdout, and how the corpus remembers the holdout.

An append needs to know where the holdout is, so that it can send its own held-out documents there.
"""

import posixpath
from dataclasses import dataclass

from ...shards.format.manifest import Manifest
from ...shards.storage.store import Store
from .destination import Destination

#: The reason under which a corpus counts the records that went to its holdout.
HELD_OUT = "held out"


@dataclass
class Output:
    """A corpus that a build writes."""

    destination: Destination
    #: 0 for the corpus, and 1 for its holdout. A task reports on each output under this number.
    number: int
    #: The corpus that an append adds to. It is None for a new corpus.
    base: Manifest | None = None

    @property
    def store(self) -> Store:
        return self.destination.store

    @property
    def is_holdout(self) -> bool:
        return self.number > 0


def holds_out(manifest: Manifest) -> bool:
    """Whether a share of the records was kept from this corpus.

    The option alone does not tell, because the holdout itself records it too.
    """
    made = manifest.provenance
    return bool(made.options.get("holdout") and (HELD_OUT in made.counts.skipped or manifest.ancestors))


def location_from(store: Store, url: str) -> str:
    """A location as a corpus records it. It is relative where it can be, so that both may be moved."""
    (host, here), (other_host, there) = _host_and_path(store.url), _host_and_path(url)
    return posixpath.relpath(there, here) if host == other_host else url


def holdout_location(store: Store, manifest: Manifest) -> str | None:
    """The path or URL of a corpus's holdout, if it has recorded one."""
    recorded = manifest.provenance.holdout
    if recorded is None or "://" in recorded or posixpath.isabs(recorded):
        return recorded
    host, here = _host_and_path(store.url)
    return host + posixpath.normpath(posixpath.join(here, recorded))


def _host_and_path(url: str) -> tuple[str, str]:
    """As in ("s3://bucket", "/train"), or ("", "/data/train") for a folder."""
    protocol, slashes, rest = url.rpartition("://")
    host, _, path = rest.partition("/")
    return protocol + slashes + host, f"/{path}"
