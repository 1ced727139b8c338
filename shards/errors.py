"""The exceptions that tokenfeed raises."""

from .storage.urls import hide_credentials


class TokenfeedError(Exception):
    """The base of every error that tokenfeed raises on purpose.

    Examples:
        >>> from tokenfeed.shards import DataError, TokenfeedError, UsageError
        >>> issubclass(DataError, TokenfeedError) and issubclass(UsageError, TokenfeedError)
        True
    """

    def __init__(self, *args: object) -> None:
        # Any message may quote an argument, and any argument may be a URL with a password or a signature.
        super().__init__(*(hide_credentials(each) if isinstance(each, str) else each for each in args))


class DataError(TokenfeedError):
    """An input or a corpus is missing, damaged or out of reach. The command line exits with 1.

    Examples:
        >>> from tokenfeed.shards import Corpus, DataError
        >>> try:
        ...     Corpus("no-such-folder/")
        ... except DataError as error:
        ...     print(error)
        /... is not a corpus: it has no manifest.json. ...
    """


class UsageError(TokenfeedError, ValueError):
    """The arguments cannot work as given. The command line exits with 2.

    Examples:
        >>> from tokenfeed.stream import Pack
        >>> Pack(0, batch_size=8)
        Traceback (most recent call last):
        UsageError: ...
    """
