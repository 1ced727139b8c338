"""Requests to whatever is behind a URL: opening its file system, retrying, and explaining a failure."""

import asyncio
import os
import resource
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import fsspec.asyn
import fsspec.config
import fsspec.core
import tenacity

from ..errors import DataError, TokenfeedError, UsageError
from . import retry
from .store import DeniedError, MissingFileError
from .urls import has_login, protocols, scrub, without_credentials

if TYPE_CHECKING:
    from .signed import Signatures

#: Requests in flight from one process. At 50 ms each, these carry 40M tokens a second.
IN_FLIGHT = 64
#: The same limit for S3. It is higher, because reusing signatures makes each request cheap in CPU.
S3_IN_FLIGHT = 256
#: A server that sends nothing for this long is asked again. A transfer that moves has no time limit.
SILENCE_SECONDS = 20
#: The same time limit for S3.
S3_SILENCE_SECONDS = 60
#: A new S3 client is costly, so the requests that need new credentials within this time share one.
RENEWAL_SECONDS = 5
_THREADS = 16
_S3 = ("s3", "s3a")
_GCS = ("gs", "gcs")
_SIGNATURES = "tokenfeed_signatures"
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}

_T = TypeVar("_T")


class _Process:
    """What all requests of one process share. Nothing in it works after `fork`."""

    def __init__(self) -> None:
        self.permits = asyncio.Semaphore(IN_FLIGHT)
        # Each request holds a socket, and the training loop needs most of the open files that are allowed.
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        sockets = S3_IN_FLIGHT if allowed == resource.RLIM_INFINITY else max(allowed // 8, IN_FLIGHT)
        self.s3_permits = asyncio.Semaphore(min(sockets, S3_IN_FLIGHT))
        self.threads = ThreadPoolExecutor(_THREADS, "tokenfeed-store")
        self.filesystems: dict[int, Any] = {}
        self.next_renewal = 0.0


# The key is the process id. A forked child keeps its parent's entry without using it. If the child's garbage
# collector took the parent's file systems, they would close connections that the parent is reading from.
_processes: dict[int, _Process] = {}


def _process() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def signatures_of(fs: Any) -> "Signatures | None":
    """The signed requests of an S3 file system that `RemoteClient` opened, if its options allow them."""
    signatures: Signatures | None = vars(fs).get(_SIGNATURES)
    return signatures


class PastTheEndError(DataError):
    """A range starts after the file's last byte."""


class RemoteClient:
    """Makes requests to the storage behind one URL, and tries them again when they fail.

    It holds no connection, so it can be pickled and used after `fork`.

    Args:
        url: Any fsspec URL. It may hold credentials.
        storage_options: Settings for the fsspec back end.
        reached: Whether the address is known to be right. Otherwise a request gets only a few tries until
            the server has answered once, so that a mistyped address is reported quickly.

    Raises:
        UsageError: An S3 URL holds a key.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, reached: bool = False) -> None:
        self.url = without_credentials(url)
        self._given = url
        self._options = dict(storage_options or {})
        self._protocol = protocols(url)[0]
        self._reached = reached
        if self._protocol in _S3 and has_login(url):
            raise UsageError(
                f"{self.url} was given with a user or key, which an S3 URL cannot carry. Set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or `key` and `secret` in storage_options."
            )

    def open(self) -> tuple[Any, str]:
        """The fsspec file system for this process and thread, and the URL's path as it spells it."""
        try:
            options = _with_defaults(self._protocol, self._options)
            # In a chain such as `zip://a::https://b`, each later link has its options under its protocol.
            for later in set(protocols(self._given)) - {self._protocol}:
                options[later] = _with_defaults(later, options.get(later, {}))
            url = self._given
            if not set(_GCS).isdisjoint(protocols(url)):
                from .gcs import without_grpc

                url, options = without_grpc(url, options)
            fs, path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            extra = _EXTRAS.get(self._protocol)
            step = f"Run `pip install 'tokenfeed[{extra}]'`" if extra else self._describe(error)
            step = "Run `pip install gcsfs`" if error.name == "gcsfs" else step
            raise UsageError(f"{self.url} needs a package that is not installed. {step}.") from None
        if self._protocol in _S3:
            from .signed import RangeSession, Signatures

            fs.retries = 1
            if fs.config_kwargs["http_session_cls"] is RangeSession and fs.max_concurrency == 1:
                vars(fs).setdefault(_SIGNATURES, Signatures())
        if fs.cachable:
            _process().filesystems[id(fs)] = fs
        return fs, path

    def request(self, action: str, attempt: Callable[[], _T]) -> _T:
        """Call `attempt` until it succeeds. A failure reads "<url> cannot be <action>: <cause>"."""
        return self._checked(tenacity.Retrying(**self._policy())(attempt), self.url, action)

    async def request_async(
        self, fs: Any, url: str, action: str, attempt: Callable[[Any], Awaitable[_T]]
    ) -> _T:
        """Like `request`, for `attempt(fs)` on the file at `url`. It waits while too many are in flight."""
        process, failed = _process(), list[Exception]()
        renewal, permits = process.next_renewal, process.s3_permits if signatures_of(fs) else process.permits

        async def when_allowed() -> _T:
            if failed:
                raise failed.pop()
            async with permits:
                renewed = self._protocol in _S3 and renewal != process.next_renewal
                return await attempt(self.open()[0] if renewed else fs)

        # Setting up tenacity costs CPU, and nearly every request succeeds. So the first try is made without
        # it. If that fails, `when_allowed` raises the same error again, which tenacity counts as try one.
        try:
            result = await when_allowed()
        except Exception as error:
            failed.append(error)
        if failed:
            result = self._checked(await tenacity.AsyncRetrying(**self._policy())(when_allowed), url, action)
        self._reached = True
        return result

    async def in_thread(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of a blocking file system. Each thread opens its own, as few are thread-safe."""
        return await asyncio.get_running_loop().run_in_executor(
            _process().threads, lambda: getattr(self.open()[0], method)(*args, **kwargs)
        )

    def _policy(self) -> dict[str, Any]:
        """Settings for tenacity. When it gives up it returns its state, and `_checked` raises the error."""
        return {
            "retry": tenacity.retry_if_exception(lambda error: isinstance(error, Exception)),
            "after": self._note_failure,
            "stop": self._gives_up,
            "wait": retry.pause,
            "retry_error_callback": lambda state: state,
        }

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        error = _error_of(state)
        refusal = retry.refusal_behind(error)
        self._reached |= refusal is not None or isinstance(error, FileNotFoundError)
        needs_credentials = (refusal and refusal.expired) or retry.found_no_credentials(error)
        if needs_credentials and time.monotonic() >= _process().next_renewal:
            # The next `open` then makes a new client, which looks the credentials up again.
            _process().next_renewal = time.monotonic() + RENEWAL_SECONDS
            fsspec.get_filesystem_class("s3").clear_instance_cache()

    def _gives_up(self, state: tenacity.RetryCallState) -> bool:
        error = _error_of(state)
        tries = retry.TRIES if self._reached else retry.TRIES_WHILE_UNREACHED
        # A store that has answered had credentials, so their lookup has most likely just been slow.
        retryable = retry.is_retryable(error) or (self._reached and retry.found_no_credentials(error))
        return state.attempt_number >= tries or isinstance(error, TokenfeedError) or not retryable

    def _checked(self, result: _T, url: str, action: str) -> _T:
        if isinstance(result, tenacity.RetryCallState):
            # It is raised with no link to the library's own error, which may hold credentials.
            raise self._explain(url, action, _error_of(result), result.attempt_number) from None
        return result

    def _explain(self, url: str, action: str, error: BaseException, tries: int) -> BaseException:
        """Turn a library's error into one that names the file, the cause and a next step."""
        if isinstance(error, TokenfeedError | MemoryError):
            return error
        refusal = retry.refusal_behind(error) or retry.Refusal(0)
        cause = self._describe(error)
        failed = f"{url} cannot be {action}: {cause}"
        if tries > 1:
            failed += f", after {tries} tries"
        if refusal.status == 416:
            return PastTheEndError(f"{failed}.")
        if refusal.status == 404 or isinstance(error, FileNotFoundError | IsADirectoryError):
            if action == "written":
                return DataError(f"{failed}. Check that the bucket exists.")
            return MissingFileError(f"{url} does not exist. Check the path.")
        if refusal.expired:
            return DataError(f"{failed}. Renew the credentials if they have expired, then run again.")
        if refusal.status == 429:
            return DataError(f"{failed}. The server limits its rate of requests: copy the files to a disk.")
        if not retry.is_retryable(error):
            denied = isinstance(error, PermissionError) or "Credential" in type(error).__name__
            if denied or refusal.status in (401, 403):
                public = " For a public bucket, set `anon` in storage_options." * (self._protocol in _S3)
                return DeniedError(f"{failed}. Check the credentials and what they allow.{public}")
            if not refusal.status and isinstance(error, TypeError | ValueError):
                return UsageError(f"{self.url} cannot be opened: {cause}. Check the URL and storage_options.")
        return DataError(f"{failed}. Check the address, the network and the server, then run again.")

    def _describe(self, error: BaseException) -> str:
        if refusal := retry.refusal_behind(error):
            return f"the server answered {refusal.status} {refusal.code}".rstrip()
        text = scrub(str(error), self._given, self._options)
        return " ".join(text.split()).rstrip(".") or type(error).__name__


def _error_of(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    # When fsspec looks up a web address, it reports any failure as a missing file. The cause has the truth.
    disguised = isinstance(error, FileNotFoundError) and str(error).lower().startswith(("http:", "https:"))
    return (error.__cause__ or error) if disguised else error


def _with_defaults(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options, over settings for many small reads that `RemoteClient` retries."""
    given = {**fsspec.config.conf.get(protocol, {}), **options}
    if protocol in _S3:
        from .signed import RangeSession

        config = {
            "max_pool_connections": S3_IN_FLIGHT,
            "read_timeout": S3_SILENCE_SECONDS,
            "retries": {"total_max_attempts": 1},
            "http_session_cls": RangeSession,
        }
        # With more concurrency, s3fs asks for a file's size before each whole read.
        return {"max_concurrency": 1, **given, "config_kwargs": config | (given.get("config_kwargs") or {})}
    if protocol not in ("http", "https", *_GCS):
        return given
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    if protocol in _GCS:
        return {"requests_timeout": (given.get("session_kwargs") or {}).get("timeout", timeout), **given}
    client = {"timeout": timeout, "trust_env": True} | (given.get("client_kwargs") or {})
    # A range counts the bytes of the file, so the server must not compress it again.
    headers = {"Accept-Encoding": "identity"} | (given.get("headers") or {})
    return {**given, "client_kwargs": client, "headers": headers}


def wait_for(work: Coroutine[Any, Any, _T]) -> _T:
    """Run on fsspec's event loop. Unlike `fsspec.asyn.sync`, an interrupt cancels the requests."""
    future = asyncio.run_coroutine_threadsafe(work, fsspec.asyn.get_loop())
    try:
        return future.result()
    finally:
        future.cancel()
