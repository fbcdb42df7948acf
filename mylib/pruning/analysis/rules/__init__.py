"""One small channel rule for each kind of operator. Importing this package registers them."""

from . import axes, elementwise, layers, own, recurrent, shapes

__all__ = ["axes", "elementwise", "layers", "own", "recurrent", "shapes"]
