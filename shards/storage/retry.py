"""Which failures of a remote request deserve another try, and how long to wait before it.

tenacity runs the tries. Judging a failure is left to this file, because each fsspec back end wraps a
different client library, which may not be installed. So it goes by the HTTP status and the class names in an
error's chain of causes.
"""

import random
import re
import ssl
from typing import NamedTuple

import tenacity

#: Eleven tries with these pauses between them outlast an outage of about a minute.
TRIES = 11
BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=32)
#: An address that has never answered is most likely mistyped, and the user should hear that soon.
TRIES_WHILE_UNREACHED = 4
#: The longest wait that a server may ask for. The Hugging Face Hub counts requests over 5 minutes.
_LONGEST_WAIT_SECONDS = 600

_CONNECTION_FAILURES = {
    *("OSError", "EOFError"),
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),  # aiohttp
    *("ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("FlexibleChecksumError", "CredentialRetrievalError"),  # botocore
    "TransportError",  # httpx
}
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, ssl.SSLCertVerificationError)
# S3 servers send these codes with the status 400 or 403, though nothing is wrong with the request.
_EXPIRED_CODES = re.compile("ExpiredToken|TokenRefreshRequired|RequestExpired")
_RETRYABLE_CODES = re.compile(
    "Throttl|SlowDown|TooManyRequests|(Request|Bandwidth)LimitExceeded"
    "|RequestTimeout|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch"
)

# tenacity's own jitter draws from the `random` module. Training code seeds that, so all ranks would retry
# together, and a retry would change what the training code draws next.
_jitter = random.SystemRandom()


class Refusal(NamedTuple):
    """A server's reply to a request that it did not carry out."""

    status: int
    #: S3's name for the reason, such as "SlowDown".
    code: str = ""
    #: The seconds that the server asked the client to wait.
    wait: int = 0
    #: Whether the credentials may have expired.
    expired: bool = False


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def refusal_behind(error: BaseException) -> Refusal | None:
    """The reply that caused an error, or None if no whole reply arrived."""
    if "HttpProcessingError" in _class_names(error):
        # aiohttp gives the status 400 to a reply that it could not parse, such as one that was cut.
        return None
    for cause in _causes(error):
        reply, code = getattr(cause, "response", cause), ""
        if isinstance(reply, dict):
            code = str(reply.get("Error", {}).get("Code", "")).lstrip("0123456789")
            status, headers = map(reply.get("ResponseMetadata", {}).get, ("HTTPStatusCode", "HTTPHeaders"))
        elif type(cause) is OSError and str(cause).startswith("Forbidden"):
            return Refusal(403)  # gcsfs reports a 403 in these words alone.
        else:
            found = (getattr(reply, name, None) for name in ("status", "status_code", "code"))
            status, headers = next(filter(None, found), None), getattr(reply, "headers", None)
        if isinstance(status, int) and 300 <= status < 600:
            headers = headers or {}
            asked = re.findall(r"^\d+$", headers.get("retry-after", ""))
            asked += re.findall(r"\br=0; *t=(\d+)", headers.get("ratelimit", ""))
            # A reply to HEAD has no body to hold a code, so S3 reports an expired token as a bare 400.
            bare = status == 400 and getattr(cause, "operation_name", "") == "HeadObject"
            expired = bare or _EXPIRED_CODES.match(code) is not None
            return Refusal(status, code, max(map(int, asked), default=0), expired)
    return None


def found_no_credentials(error: BaseException) -> bool:
    """Whether an S3 client has no credentials.

    botocore gives a machine's role service one second to answer. It takes a slower reply to mean that there
    is no role, and that client never asks again.
    """
    return "NoCredentialsError" in _class_names(error)


def is_retryable(error: BaseException) -> bool:
    """Whether the same request could well succeed in a moment."""
    if refusal := refusal_behind(error):
        busy = refusal.status in (408, 429) or (refusal.status >= 500 and refusal.status != 501)
        return busy or refusal.expired or _RETRYABLE_CODES.search(refusal.code) is not None
    if any(isinstance(cause, _PERMANENT_ERRORS) for cause in _causes(error)):
        return False
    return not _CONNECTION_FAILURES.isdisjoint(_class_names(error))


def pause(state: tenacity.RetryCallState) -> float:
    """Seconds to wait before the next try: what the server asked for, plus a pause that grows."""
    error = state.outcome.exception() if state.outcome else None
    refusal = refusal_behind(error) if error else None
    asked = min(refusal.wait, _LONGEST_WAIT_SECONDS) if refusal else 0
    return asked + BACKOFF(state) * _jitter.uniform(0.5, 1)
