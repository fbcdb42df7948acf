"""Chooses between a kernel and torch's own operators, by timing both on the device."""
