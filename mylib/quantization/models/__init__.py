"""Quantization of whole models: prepare, calibrate, convert."""
