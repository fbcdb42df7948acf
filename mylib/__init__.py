"""Fast PyTorch operators that install with pip and compile on first import."""

import sys as _sys

from . import _moved, activations, correlation, lstm, pruning, quantization
from ._build import loader as _loader
from ._build.errors import NativeUnavailableError
from ._core.backend import backend
from ._core.decompositions import decompositions
from ._core.status import status
from ._model import pretrained as _pretrained
from ._model.compare import Comparison, compare
from .activations import *  # noqa: F403
from .correlation import *  # noqa: F403
from .lstm import *  # noqa: F403
from .pruning import *  # noqa: F403
from .quantization import *  # noqa: F403

__version__ = "0.3.0"

__all__ = ["Comparison", "NativeUnavailableError", "backend", "compare", "decompositions", "status"]
__all__ += activations.__all__
__all__ += correlation.__all__
__all__ += lstm.__all__
__all__ += pruning.__all__
__all__ += quantization.__all__

_moved.register()
_pretrained.register_quantizer()


def _is_command_line() -> bool:
    """Whether this import is the start of `python -m mylib`, whose commands load for themselves."""
    return _sys.argv[:1] == ["-m"] and _sys.orig_argv[-len(_sys.argv)] in ("mylib", "-mmylib")


if not _is_command_line():
    _loader.load_at_import()
