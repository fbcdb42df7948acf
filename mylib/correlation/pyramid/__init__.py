"""Lookups in a correlation pyramid that is never built."""
