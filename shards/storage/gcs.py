"""Google Cloud Storage over plain HTTP requests, which work in forked workers.

gcsfs's default class looks each bucket up over gRPC. Once a process has done so, gRPC aborts or hangs in its
forked children. gcsfs's base class uses no gRPC. It is registered here under a protocol of its own, so that
`gs://` keeps its meaning for the rest of the user's program.
"""

import re
from collections.abc import Mapping
from typing import Any

import fsspec
from gcsfs.core import GCSFileSystem

_PROTOCOL = "tokenfeedgs"


class _HttpOnlyFileSystem(GCSFileSystem):  # type: ignore[misc]
    protocol = ("gs", "gcs", _PROTOCOL)


fsspec.register_implementation(_PROTOCOL, _HttpOnlyFileSystem, clobber=True)


def without_grpc(url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The URL and options with which fsspec opens the same files through the base class."""
    # In a chain such as `zip://a::gs://b`, a later link has its options under the name of its protocol.
    renamed = {_PROTOCOL if name in ("gs", "gcs") else name: value for name, value in options.items()}
    return re.sub(r"(^|::)gc?s://", rf"\1{_PROTOCOL}://", url), renamed
