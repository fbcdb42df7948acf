"""Fast PyTorch operators that install with pip and compile on first import."""

__version__ = "0.1.0"
