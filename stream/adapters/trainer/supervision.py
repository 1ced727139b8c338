"""Checks that a `Trainer` would learn something from a stream's labels, and would score the same classes."""

from typing import Any

from transformers import Trainer

from ....shards import UsageError
from ...loading.dataset import TokenStream
from ...loading.feed import feed_of, timeline_of
from ...planning.timeline import Timeline


def has_usual_loss(trainer: Any) -> bool:
    """Whether the loss is the one that the model returns: nothing of the user's or TRL's computes it."""
    owners = [kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind)]
    ours = all(kind is Trainer or kind.__module__.startswith(f"{__package__}.") for kind in owners)
    return ours and not trainer.compute_loss_func


def require_labels(stream: TokenStream) -> None:
    """Raise if the loss of a transformers model would teach nothing on this stream, or the wrong thing."""
    timeline = timeline_of(stream)
    if any(each.cutting.sides == "rows" for each in timeline.since()):
        raise UsageError(
            "The model's own loss would learn the rejected replies too. Use class DPO(TokenStreamMixin, "
            "trl.DPOTrainer), or put a Trainer with your own compute_loss after the mixin."
        )
    # The function of `stream.map` may add labels.
    if not feed_of(stream).maps and (lack := _lack_of_labels(timeline)):
        raise UsageError(f"This stream has no labels to train on, and serves only for predict. {lack}")


def _lack_of_labels(timeline: Timeline) -> str | None:
    if timeline.last.objective is None:
        return "It has objective=None. Give it an objective."
    manifests = [timeline.last.sources.readers[source].manifest for source in timeline.last.context.used]
    if all(each.provenance.options.get("add_generation_prompt") for each in manifests):
        return "It holds prompts. Build it from whole conversations, without add_generation_prompt=True."
    return timeline.last.objective.lacks_labels(timeline.last.context)


def require_same_classes(training: TokenStream, other: TokenStream) -> None:
    """A class is stored as its place in `label_names`, so with other names the wrong ones are scored."""
    ours, theirs = (_label_names(timeline_of(stream)) for stream in (training, other))
    if ours and theirs and ours != theirs:
        raise UsageError(
            f"The training stream has the classes {ours}, and {other!r} has {theirs}. Build that corpus with "
            "label_names=train.label_names, where train is the training corpus."
        )


def _label_names(timeline: Timeline) -> list[Any]:
    named = (timeline.last.corpora[source].label_names for source in timeline.last.context.used)
    return list(next(filter(None, named), ()))
