"""Adding columns to a corpus that has been built."""
