"""Hugging Face's `Trainer` on a `TokenStream`."""

import transformers
from transformers.utils.import_utils import is_accelerate_available

# This comes before the import of `Trainer`, which can itself fail with a less helpful message.
if [int(part) for part in transformers.__version__.split(".")[:2]] < [5, 25] or not is_accelerate_available():
    raise ImportError(
        "TokenStreamTrainer and TokenStreamMixin need accelerate, and transformers 5.25 or later (this is "
        f"{transformers.__version__}): pip install 'transformers>=5.25' accelerate. The rest of tokenfeed "
        "works from transformers 4.57 on, in a plain loop or with accelerate or Lightning."
    )

from .mixin import TokenStreamMixin as TokenStreamMixin
from .mixin import TokenStreamTrainer as TokenStreamTrainer
