"""`TokenStream` and `Loader`, with their ranks and worker processes."""
