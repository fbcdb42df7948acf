"""Builds, caches and loads the C++ and CUDA sources that live in this folder."""
