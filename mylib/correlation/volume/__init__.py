"""Windows along the depth of a stored volume."""
