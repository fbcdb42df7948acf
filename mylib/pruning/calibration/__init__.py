"""Choosing channels by what they do on data, and refitting the layers that lose them."""

from ..._model.batches import Batches
from .refit import refit
from .scoring import score_units
from .sensitivity import Sensitivity
from .session import Session

__all__ = ["Batches", "Sensitivity", "Session", "refit", "score_units"]
