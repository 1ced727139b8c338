"""Where files are kept: a local folder, a bucket or a web server, and the caches on a local disk."""
