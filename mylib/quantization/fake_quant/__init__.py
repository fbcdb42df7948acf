"""`FakeQuantize` and its observers."""
