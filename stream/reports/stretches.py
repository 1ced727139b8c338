"""A warning for rows that would cut the stretches of a corpus that was built to fill in the middle."""

import warnings

import numpy as np

from ...shards.advice import option
from ...shards.tokenizer import FIM_SPAN
from ..planning.plan import CUT, TOKENS
from ..reading.pipeline import Pipeline


def warn_of_cut_stretches(pipeline: Pipeline) -> None:
    """A stretch starts every `fim_span` tokens of a document, so only cuts there leave it whole."""
    layout, cutting = pipeline.layout, pipeline.cutting
    for source, reader in enumerate(pipeline.sources.readers):
        options = reader.manifest.provenance.options
        span = options.get("fim_span", FIM_SPAN)
        if not options.get("fim") or (cutting.width and not cutting.width % span and not cutting.overlap):
            continue
        totals = np.sum(
            [stage.plan.totals for stage in pipeline.course(pipeline.start[0]).sequence.stages], axis=0
        )
        if totals[source, CUT if cutting.width else TOKENS]:
            cuts_evenly = cutting.width and not cutting.overlap
            rebuild = f", or build with {option('fim_span', layout.width)}" if cuts_evenly else ""
            warnings.warn(
                f"{reader.store.url} is filled in the middle in stretches of {span:,} tokens, and "
                f"{layout.describe()} cuts some of them, so a middle can lack its prefix or suffix. Use "
                f"Pack, Bucket or Pad with no overlap and rows of a multiple of {span:,} tokens{rebuild}.",
                stacklevel=3,
            )
