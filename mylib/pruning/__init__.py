"""Structured pruning: channel masks for one layer, and smaller whole models."""

from .modules import (
    ActivationReconstruction,
    BiasHook,
    PruningParametrization,
    ZeroesParametrization,
    mask_layer,
)
from .plan import Plan
from .pretrained import load_pruned
from .pruner import ChannelPruner, prune

__all__ = [
    "ActivationReconstruction",
    "BiasHook",
    "ChannelPruner",
    "Plan",
    "PruningParametrization",
    "ZeroesParametrization",
    "load_pruned",
    "mask_layer",
    "prune",
]
