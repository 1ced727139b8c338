"""Telling URLs from paths, and keeping their credentials out of what is shown or stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

# urllib.parse, yarl and fsspec's own parser cannot replace these patterns. They miss the password in
# `s3://key:se/cret@bucket` and in `zip://a::ftp://me:pw@host`, and take the `?` in `part-?.txt` for a query.
_URL = re.compile(r"(?:[a-z][\w+.-]*::)*[a-z][\w+.-]+://", re.IGNORECASE)
# A password may hold `/` and `@`. Digits between the colon and a slash are a port, not a password.
_LOGIN = re.compile(r"(?<=://)(?:[^/:@\[]*:(?!\d+[/?#])[^@]*@(?:[^/?#]*@)?|[^/?#]*@)")
# In Azure's URLs, `name@` before the host is a container, not a user.
_CONTAINER = re.compile(r"(?:abfss?|wasbs?|az)://[^/:@]*@", re.IGNORECASE)
# Outside HTTP, a `?` with no `=` after it is a wildcard or part of a name.
_QUERY = re.compile(r"\?[^=]*=.*", re.DOTALL)
_HTTP_QUERY = re.compile(r"[?#].*", re.DOTALL)
_NEXT_IN_CHAIN = re.compile(r"::(?=[a-z][\w+.-]*:[:/])", re.IGNORECASE)
# A URL in a sentence ends before a space, the punctuation that closes it, or the next URL of a list. It may
# have only one slash after its protocol, since `pathlib.Path` removes the other.
_URL_IN_TEXT = re.compile(
    r"""[a-z][\w+.-]{1,20}:/(?:(?!,\W?\w{2,20}:/)\S)*(?<![.,:;)\]}'"`])""", re.IGNORECASE
)
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|header|cookie|param|connection", re.I)


def is_url(location: str) -> bool:
    """Whether a location starts with a protocol, such as `s3://` or `simplecache::s3://`."""
    return _URL.match(location) is not None


def protocols(url: str) -> list[str]:
    """The protocol of each link of a URL such as `zip://a::https://b`."""
    return [link.partition(":")[0].lower() for link in _NEXT_IN_CHAIN.split(url)]


def is_http(url: str) -> bool:
    """Whether a URL is a web address."""
    return url.lower().startswith(("http://", "https://"))


def without_credentials(url: str) -> str:
    """A URL without its login and its query, which may be a signature. A local path comes back as it is."""
    return "::".join(_split(link)[0] for link in _NEXT_IN_CHAIN.split(url)) if is_url(url) else url


def hide_credentials(text: str) -> str:
    """A message or a repr, with each URL in it shown without its login and its query."""

    def shown(found: re.Match[str]) -> str:
        url = re.sub(r"(?<=\w):/(?!/)", "://", found[0])
        safe = without_credentials(url)
        return found[0] if safe == url else safe

    return _URL_IN_TEXT.sub(shown, text)


def _split(url: str) -> tuple[str, list[str]]:
    """One URL as it may be shown, and the login and query that were taken out of it."""
    hidden = []
    login = _LOGIN.match(url, url.find("://") + 3)
    if login and not _CONTAINER.match(url):
        hidden.append(login[0][:-1])
        url = url[: login.start()] + url[login.end() :]
    query = (_HTTP_QUERY if is_http(url) else _QUERY).search(url)
    if query:
        hidden.append(query[0][1:])
        url = url[: query.start()]
    return url, hidden


def has_login(url: str) -> bool:
    """Whether a URL has `user@` or `user:password@` before its host."""
    return _LOGIN.match(url, url.find("://") + 3) is not None


def scrub(text: str, url: str, storage_options: Mapping[str, Any]) -> str:
    """Another library's message, without the credentials that were given in `url` or `storage_options`."""
    in_url = [hidden for link in _NEXT_IN_CHAIN.split(url) for hidden in _split(link)[1]]
    pieces = [piece for hidden in in_url for piece in re.split("[:&=]", hidden)]
    secrets = {*in_url, *pieces, *map(unquote, pieces), *_secret_values(storage_options, secret=False)}
    text = hide_credentials(text)
    for secret in sorted(secrets, key=len, reverse=True):
        # Short pieces of a query, such as "1" or "sv", are no secrets and would match all over the text.
        if len(secret) > 3:
            text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
    return text


def _secret_values(value: Any, secret: bool) -> Iterator[str]:
    """The strings that lie, at any depth, below an option whose name suggests a credential."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secret_values(inner, secret or _SECRET_OPTION.search(str(name)) is not None)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secret_values(inner, secret)
    elif secret and isinstance(value, str):
        yield value
