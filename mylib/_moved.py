"""Pickles name the module of each class and function. This leads those of earlier releases on."""

import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_INT8 = "QuantizedLSTM QuantizedLSTMCell QuantizedGRU QuantizedGRUCell"
_MASKS = "PruningParametrization ZeroesParametrization _TransposedZeroes mask_layer"
_INTEGER = "Quantize IntegerConv IntegerLinear IntegerEmbedding"

# The old module, the new one, and the names. "old=new" is one that changed too.
MOVED = (
    ("activations.norms.stand_ins", "activations.norms.lazy", "offer=pre_hook"),
    ("lstm.calibration", "lstm.int8.calibration", "QConfig"),
    ("lstm.quantized", "lstm.int8.modules", _INT8),
    ("lstm.quantized", "lstm.int8.buffers", "Report"),
    ("lstm.scripting", "lstm.int8.scripting", _INT8),
    ("lstm.stored", "lstm.int8.buffers", "Report"),
    ("pruning.channel_set", "pruning.layer_masks.channel_set", "KeptChannels PrunedSet"),
    ("pruning.modules", "pruning.layer_masks.modules", _MASKS),
    ("pruning.modules", "pruning.layer_masks.modules", "ActivationReconstruction BiasHook"),
    ("pruning.plan", "pruning.plans.plan", "Plan"),
    ("pruning.pretrained", "pruning.plans.pretrained", "load_pruned"),
    ("pruning.summary", "pruning.plans.summary", "Summary=PickledTuple"),
    ("quantization.models.calibration", "quantization.calibration", "calibrate"),
    ("quantization.models.integer", "quantization.integer.layers", _INTEGER),
    ("quantization.models.integer", "quantization.integer.norms", "FoldedNorm"),
    ("quantization.models.prepare", "quantization.models.attention", "_stay_on_the_slow_path"),
    ("quantization.modules", "quantization.estimators", "StraightThroughEstimator"),
    ("quantization.modules", "quantization.fake_quant.modules", "FakeQuantize"),
)


class _OldModules:
    """Makes a module that is gone, when a pickle asks for it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_old = any(name == f"{__package__}.{old}" for old, _, _ in MOVED)
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The default will do."""

    def exec_module(self, module: ModuleType) -> None:
        for old, new, names in MOVED:
            for name in names.split() if module.__name__ == f"{__package__}.{old}" else ():
                before, _, now = name.partition("=")
                value = pkgutil.resolve_name(f"{__package__}.{new}:{now or before}")
                setattr(module, before, value)


def register() -> None:
    sys.meta_path.append(finder := _OldModules())
    for old, _, _ in MOVED:  # Some modules are still there, and have lost a name.
        if module := sys.modules.get(f"{__package__}.{old}"):
            finder.exec_module(module)
