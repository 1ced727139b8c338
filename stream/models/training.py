"""The checks that need to know how a model is trained, so that only a trainer's adapter can ask for them.

Importing this file does not import transformers.
"""

from typing import Any

from ...shards import UsageError
from ..planning.timeline import Timeline


def check_split_rows(timeline: Timeline, cp_size: int) -> None:
    """Raise if accelerate's context parallelism over `cp_size` processes would misread the stream's rows."""
    layouts = [period.layout for period in timeline.since()]
    cause = "Context parallelism drops the attention mask, so"
    if cp_size > 1 and any(layout.packed and layout.isolates for layout in layouts):
        raise UsageError(
            f"{cause} the documents of a packed row would attend to each other. Use Bucket or Pad, or Concat "
            "with isolate=False to accept that."
        )
    if cp_size > 1 and any(layout.pads_left for layout in layouts):
        raise UsageError(f'{cause} tokens would attend to the padding before them. Use padding_side="right".')


def require_labels(timeline: Timeline, is_mapped: bool) -> None:
    """Raise if the loss of a transformers model would teach nothing on this stream, or the wrong thing."""
    if any(each.cutting.sides == "rows" for each in timeline.since()):
        raise UsageError(
            "The model's own loss would learn the rejected replies too. Use class DPO(TokenStreamMixin, "
            "trl.DPOTrainer), or put a Trainer with your own compute_loss after the mixin."
        )
    # The function of `stream.map` may add labels.
    if not is_mapped and (lack := _lack_of_labels(timeline)):
        raise UsageError(f"This stream has no labels to train on, and serves only for predict. {lack}")


def _lack_of_labels(timeline: Timeline) -> str | None:
    if timeline.last.objective is None:
        return "It has objective=None. Give it an objective."
    manifests = [timeline.last.sources.readers[source].manifest for source in timeline.last.context.used]
    if all(each.provenance.options.get("add_generation_prompt") for each in manifests):
        return "It holds prompts. Build it from whole conversations, without add_generation_prompt=True."
    return timeline.last.objective.lacks_labels(timeline.last.context)


def require_same_classes(training: Timeline, other: Timeline, other_name: str) -> None:
    """A class is stored as its place in `label_names`, so with other names the wrong ones are scored."""
    ours, theirs = _label_names(training), _label_names(other)
    if ours and theirs and ours != theirs:
        raise UsageError(
            f"The training stream has the classes {ours}, and {other_name} has {theirs}. Build that corpus "
            "with label_names=train.label_names, where train is the training corpus."
        )


def _label_names(timeline: Timeline) -> list[Any]:
    named = (timeline.last.corpora[source].label_names for source in timeline.last.context.used)
    return list(next(filter(None, named), ()))
