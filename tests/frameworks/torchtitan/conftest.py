import support.titan  # noqa: F401
