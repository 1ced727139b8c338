"""Facts about documents, and choices of documents. Only the facts need pyarrow, and only SQL needs DuckDB."""
