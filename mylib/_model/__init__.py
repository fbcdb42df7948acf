"""What the whole-model calls of all families share."""
