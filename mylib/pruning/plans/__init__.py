"""What was cut: the plan, its summary, and their place in transformers' files."""
