"""What every other layer shares: sources, pieces, rows, batches, the pinned hash and compiled loops."""
