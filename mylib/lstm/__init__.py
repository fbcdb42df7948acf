"""LSTMs and GRUs that are fused, can be calibrated or trained for int8, and their int8 forms."""

from .cell import LSTMCell
from .convert import quantize_rnn
from .gru import GRU, GRUCell
from .int8 import loading as _loading  # noqa: F401
from .int8.calibration import QConfig
from .int8.modules import QuantizedGRU, QuantizedGRUCell, QuantizedLSTM, QuantizedLSTMCell
from .modules import LSTM

__all__ = [
    "GRU",
    "LSTM",
    "GRUCell",
    "LSTMCell",
    "QConfig",
    "QuantizedGRU",
    "QuantizedGRUCell",
    "QuantizedLSTM",
    "QuantizedLSTMCell",
    "quantize_rnn",
]
