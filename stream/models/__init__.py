"""Whether a stream's batches fit a model: the check, and the guard that runs it unasked."""
