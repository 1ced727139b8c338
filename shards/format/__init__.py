"""The files of a corpus: what their bytes mean, and how they are written, read and checked."""
