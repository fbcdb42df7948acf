"""Kinds of torch's layers, for `isinstance`, named through their public classes."""

from typing import Any

from torch import nn


def _family(*classes: type) -> Any:
    """Their nearest common base, which other libraries' layers extend too, or else themselves."""
    base = next(kind for kind in classes[0].__mro__ if all(issubclass(c, kind) for c in classes))
    return classes if base is nn.Module else (base,)


_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)

# With the number of axes of an unbatched input.
INSTANCE_NORMS = {nn.InstanceNorm1d: 2, nn.InstanceNorm2d: 3, nn.InstanceNorm3d: 4}
BATCH_NORMS = _family(*_BATCH_NORMS)
RUNNING_NORMS = _family(*_BATCH_NORMS, *INSTANCE_NORMS)
CONVOLUTIONS = _family(nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
DROPOUTS = _family(*_DROPOUTS, nn.AlphaDropout, nn.FeatureAlphaDropout)
