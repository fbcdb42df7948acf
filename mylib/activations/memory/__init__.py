"""Keeps recipes for backward in place of tensors, and reports who holds the rest."""
