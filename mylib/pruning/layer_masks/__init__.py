"""Masks on the output channels of one layer, and the kernel that widens its result."""
