"""From document lengths to the order of batches. It reads indexes, and never a token."""
