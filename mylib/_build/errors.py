"""The one error that says why native kernels cannot run."""


class NativeUnavailableError(RuntimeError):
    """Native kernels cannot be built, loaded or trusted. The message gives cause and cure.

    Only the "native" backend raises it. Under "auto" the same text is a warning, and the reference
    runs.

    Example:
        >>> try:
        ...     with mylib.backend("native"):
        ...         y = swish_me(torch.ones(3))
        ... except NativeUnavailableError as error:
        ...     print("No kernels:", error)
    """
