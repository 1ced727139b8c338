"""From a position to its batch: fetching, decoding and arranging blocks within a memory budget."""
