"""The one error that says why native kernels cannot run."""


class NativeUnavailableError(RuntimeError):
    """Native kernels cannot be built, loaded or trusted. The message gives cause and cure."""
