"""Structured pruning: channel masks for one layer, and smaller whole models."""

from .layer_masks.modules import (
    ActivationReconstruction,
    BiasHook,
    PruningParametrization,
    ZeroesParametrization,
    mask_layer,
)
from .plans.plan import Plan
from .plans.pretrained import load_pruned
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
