"""The int8 modules, their checkpoints, and the choice of each matrix's precision."""

from . import scripting as scripting  # It registers what torch.jit.script gets.
