"""The LSTM's operators, and how a sequence runs through them. Nothing here knows a module."""
