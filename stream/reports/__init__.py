"""What a stream delivers, and where a batch came from."""
