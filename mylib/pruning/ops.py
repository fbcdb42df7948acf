from .reference import widen_channels
