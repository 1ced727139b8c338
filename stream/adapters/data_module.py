"""`TokenStreamDataModule`: streams for a Lightning `Trainer`."""

import functools
from typing import Any

from lightning.pytorch import LightningDataModule

from ...shards import UsageError
from ..loading.dataset import TokenStream
from ..loading.feed import feed_of
from ..loading.loader import Loader, attach
from .lightning import InLightning, read_checkpoint


class TokenStreamDataModule(LightningDataModule):
    """Makes the loaders of streams for a Lightning `Trainer`, which then sets their epochs and resumes them.

    Args:
        train: The stream for `fit`.
        val: The stream for validation.
        test: The stream for `test`.
        predict: The stream for `predict`.
        **options: Those of `TokenStream.loader`, such as `num_workers`.

    Raises:
        UsageError: If one of the four is no `TokenStream`.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> from tokenfeed.stream.adapters import TokenStreamDataModule
        >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
        >>> data = TokenStreamDataModule(stream, num_workers=0)  # for trainer.fit(module, data)
        >>> len(data.train_dataloader()) == len(stream)
        True
    """

    def __init__(
        self,
        train: TokenStream | None = None,
        val: TokenStream | None = None,
        test: TokenStream | None = None,
        predict: TokenStream | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # Lightning looks for these four methods, and skips validation where there is no `val_dataloader`.
        for name, stream in {"train": train, "val": val, "test": test, "predict": predict}.items():
            if not isinstance(stream, TokenStream | None):
                raise UsageError(f"{name} must be a TokenStream, not a {type(stream).__name__}.")
            if stream is not None:
                setattr(self, f"{name}_dataloader", functools.partial(self._open, name, stream, **options))

    def _open(self, use: str, stream: TokenStream, **options: Any) -> Loader:
        loader = stream.loader(**options)
        attach(loader, InLightning(self.trainer))
        if use != "train":
            loader.set_epoch(feed_of(stream).chosen_epoch)
        elif self.trainer:
            read_checkpoint(loader, self.trainer)
        return loader
