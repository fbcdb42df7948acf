"""Choosing channels by what they do on data, and refitting the layers that lose them."""
