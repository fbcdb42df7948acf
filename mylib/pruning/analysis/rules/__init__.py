"""One small channel rule for each kind of operator. Importing this package registers them."""

from . import attention, axes, elementwise, layers, norms, own, recurrent, shapes

__all__ = ["attention", "axes", "elementwise", "layers", "norms", "own", "recurrent", "shapes"]
