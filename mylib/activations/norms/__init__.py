"""Batch and group norms, fused with their activations."""
