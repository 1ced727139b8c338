"""What `Trainer.predict` returned for a stream, as `in_input_order` and `best_answers` read it."""

from typing import Any, Protocol, runtime_checkable

from ...shards import UsageError
from ...shards.arrays import Array


@runtime_checkable
class Predicted(Protocol):
    """transformers' `PredictionOutput`. `TokenStreamMixin` adds `pieces`, whose `row` indexes these."""

    @property
    def predictions(self) -> Any: ...


def pieces_with_predictions(output: Predicted) -> list[tuple[Array, Any]]:
    """The rows of all ranks: as one group, or under `eval_do_concat_batches=False` as one for each step."""
    pieces = getattr(output, "pieces", None)
    if pieces is None or output.predictions is None:
        raise UsageError(
            "This output has no predictions for the rows of a stream. Pass what trainer.predict(stream) "
            "returned, from a TokenStreamTrainer with prediction_loss_only=False."
        )
    if isinstance(pieces, list):
        return list(zip(pieces, output.predictions, strict=True))
    return [(pieces, output.predictions)]
