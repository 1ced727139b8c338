"""Answers questions about a stream: what it delivers, what that costs, and where a batch came from."""
