"""LSTMs that can be observed block by block, and their int8 counterparts."""

from .calibration import QConfig
from .cell import LSTMCell
from .convert import quantize_lstm
from .modules import LSTM
from .quantized import QuantizedLSTM, QuantizedLSTMCell

__all__ = ["LSTM", "LSTMCell", "QConfig", "QuantizedLSTM", "QuantizedLSTMCell", "quantize_lstm"]
