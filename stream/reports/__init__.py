"""What a stream delivers, where a batch came from, and whether it fits a model."""
