"""Builds, caches and loads the C++ and CUDA sources in `_native`. It knows no family by name."""
