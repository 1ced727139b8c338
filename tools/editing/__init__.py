"""Making or changing a corpus without tokenizing: annotate, copy, import and export."""
