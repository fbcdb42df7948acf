"""LSTMs and GRUs that are fused, can be calibrated or trained for int8, and their int8 forms."""

from .calibration import QConfig
from .cell import LSTMCell
from .convert import quantize_lstm, quantize_rnn
from .gru import GRU, GRUCell
from .modules import LSTM
from .quantized import QuantizedGRU, QuantizedGRUCell, QuantizedLSTM, QuantizedLSTMCell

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
    "quantize_lstm",
    "quantize_rnn",
]
