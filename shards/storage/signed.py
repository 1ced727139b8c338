"""Reading many ranges of an S3 object with one signature.

botocore takes several times more CPU to build, sign and parse a request than it takes to send it. A signature
need not cover the `Range` header. So the first read of an object goes through s3fs as a request for all of
it, and gets its range after it is signed. Later reads send that same request with another range.

Nothing here knows of credentials, regions, endpoints, proxies, certificates or time-outs: the request is the
one that botocore made, and it travels over botocore's own connections.

obstore is hardly faster than this, and its requests hang in a process whose parent used it before the fork.
"""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from aiobotocore.httpsession import AIOHTTPSession

#: How long a signed request is used. S3 takes one for 5 minutes at least, and a clock may be off.
REUSE_SECONDS = 120


class _Signed(NamedTuple):
    """A request for a whole object, as botocore signed it."""

    session: "RangeSession"
    fields: dict[str, Any]
    headers: dict[str, Any]


@dataclass
class _Read:
    """A read that is passing through s3fs."""

    #: The value of the Range header.
    span: str
    #: Stores the request for reuse, once botocore has signed it.
    keep: Callable[[_Signed], None]
    #: An error reply to the reused request, or None. It is handed to botocore as if it were the reply to a
    #: new request, so that botocore raises its usual error.
    reply: Any


_current: ContextVar[_Read | None] = ContextVar("tokenfeed_read", default=None)


class RangeSession(AIOHTTPSession):  # type: ignore[misc]
    """aiobotocore's `http_session_cls`, which gets each request once it is signed."""

    async def send(self, request: Any) -> Any:
        read = _current.get()
        # On the way, botocore may ask for a bucket's region or for a token. Only an object comes as a stream.
        if read is None or not request.stream_output:
            return await super().send(request)
        if (reply := read.reply) is not None:
            read.reply = None
            return reply
        fields = {name: value for name, value in vars(request).items() if name != "headers"}
        signed = _Signed(self, fields, dict(request.headers))
        read.keep(signed)
        return await self.send_range(signed, read.span)

    def send_range(self, signed: _Signed, span: str) -> Awaitable[Any]:
        request = SimpleNamespace(**signed.fields, headers=signed.headers | {"Range": span})
        return super().send(request)  # type: ignore[no-any-return]


class Signatures:
    """The signed requests of one S3 file system, by path. Only its event loop uses them."""

    def __init__(self) -> None:
        self._signed: dict[str, _Signed] = {}
        self._until = 0.0

    async def read(self, path: str, start: int, end: int, ask_s3fs: Callable[[], Awaitable[bytes]]) -> bytes:
        """The object's bytes from `start` to `end`. `ask_s3fs` asks for the object with no range."""
        if time.monotonic() >= self._until:
            self._signed, self._until = {}, time.monotonic() + REUSE_SECONDS
        span, table, reply = f"bytes={start}-{end - 1}", self._signed, None
        if signed := table.get(path):
            reply = await signed.session.send_range(signed, span)
            if reply.status_code < 300:
                data: bytes = await reply.content
                return data
            if reply.status_code < 404:
                # A redirect or a denial may be due to the old signature, so the request is signed anew.
                reply.raw.close()
                reply = None
        token = _current.set(_Read(span, lambda signed: table.__setitem__(path, signed), reply))
        try:
            return await ask_s3fs()
        except Exception:
            table.pop(path, None)
            raise
        finally:
            _current.reset(token)
