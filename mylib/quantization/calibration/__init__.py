"""Fits a model's quantizers to data, and checks the result on data that it did not fit."""

from .fitting import calibrate

__all__ = ["calibrate"]
