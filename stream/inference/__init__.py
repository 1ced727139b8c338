"""From a model's outputs back to the input's records."""
