"""transformers' quantizer interface, through which its files hold a quantized model.

The config lists the saved tensors, so that a model can take their form before they are read.
"""

import base64
import importlib
import json
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._core.table import listed
from . import pretrained, restoring
from .state import join

METHOD = "mylib"
VERSION = 1


class Config(QuantizationConfigMixin):
    def __init__(self, version: Any = VERSION, tensors: Any = None, **_: Any) -> None:
        self.quant_method, self.version, self.tensors = METHOD, version, tensors  # type: ignore[assignment]

    @classmethod
    def of(cls, state: restoring.State, extras: restoring.State) -> "Config":
        entries = {
            name: [t.shape, str(t.dtype).removeprefix("torch.")] for name, t in state.items()
        }
        for name, tensor in extras.items():
            if restoring.is_extra(name, tensor):
                entries[name].append(base64.b64encode(bytes(tensor.tolist())).decode())
        return cls(VERSION, pretrained.packed(json.dumps(entries).encode()))

    def outline(self) -> dict[str, Tensor]:
        """The saved tensors. All but the extra ones are on the meta device."""
        if self.version != VERSION:
            raise ValueError(
                f"the quantization_config has version {self.version!r}, and this mylib reads "
                f"{VERSION}. Upgrade mylib"
            )
        content = pretrained.unpacked(self.tensors, "quantization_config")
        try:
            return {
                name: torch.tensor([*base64.b64decode(values[0])], dtype=torch.uint8, device="cpu")
                if values
                else torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
                for name, (shape, dtype, *values) in json.loads(content).items()
            }
        except (ValueError, TypeError, AttributeError, RuntimeError):
            raise ValueError('"quantization_config" in the config is damaged') from None


def _renamer(model: Any, saved: restoring.State) -> Callable[[str], str]:
    """From the file's names to the model's, which may have another head than the one saved."""
    prefix, paths = model.base_model_prefix, {path for path, _ in model.named_modules()}
    options: list[Callable[[str], str]] = [
        lambda path: path,
        lambda path: join(prefix, path).rstrip("."),
        lambda path: "" if path == prefix else path.removeprefix(f"{prefix}."),
    ]
    modules = {name.rpartition(".")[0] for name in saved}
    return max(options, key=lambda rename: sum(rename(path) in paths for path in modules))


def _untie(model: Any) -> set[str]:
    """transformers must not tie integer layers, which do that themselves. Returns their names."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    tied = getattr(model, "all_tied_weights_keys", {})
    kept = {target: source for target, source in tied.items() if {target, source} <= names}
    if kept != tied:
        model.all_tied_weights_keys, model._tied_weights_keys = kept, dict(kept)
    return tied.keys() - kept.keys()


class Quantizer(HfQuantizer):
    requires_calibration = True
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        if extras := restoring.extras(model):
            state = model.state_dict() | extras
            model.config.quantization_config = Config.of(state, extras)
            return state, {}
        vars(model.config).pop("quantization_config", None)  # This part of a model is in float.
        return None, {}

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> Any:
        config: Any = self.quantization_config
        saved = config.outline()
        rename, strict = _renamer(model, saved), restoring.strict_finder(model)
        is_same_class = type(model).__name__ in (model.config.architectures or ())
        paths = dict(model.named_modules(remove_duplicate=False))
        changed = restoring.restore(
            model, saved, lambda path: (strict if is_same_class else paths.get)(rename(path))
        )
        self.saved = {rename(name) for name, tensor in saved.items() if tensor.is_meta}
        untied = _untie(model) & model.state_dict().keys() - self.saved
        if untied:
            raise ValueError(
                f"a {type(model).__name__} ties {listed(sorted(untied))} to a layer that is "
                "quantized. Load the class that was saved"
            )
        absent = [name for name in model.state_dict() if name not in self.saved]
        if is_same_class and absent:
            raise ValueError(f"the checkpoint is for another model: it lacks {listed(absent)}")
        # What transformers would do to initialise these modules needs their float weights.
        for path, module in model.named_modules():
            own = [*module.named_parameters(path, False), *module.named_buffers(path, False)]
            is_filled = all(name in self.saved or t.numel() == 0 for name, t in own)
            if module in changed or (is_filled and not {*changed}.isdisjoint(module.modules())):
                module._is_hf_initialized = True
        # The config holds these already.
        extras = {
            re.escape(n.removeprefix(f"{model.base_model_prefix}.")) + "$"
            for n in saved
            if not saved[n].is_meta
        }
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *extras,
        }
        # transformers calls this before the next hook. Layers then read their tensors, and one that
        # the files lack is uninitialised.
        vars(model)["eval"] = lambda: self._require_all_read(model).eval()
        return model

    def _require_all_read(self, model: Any) -> Any:
        vars(model).pop("eval", None)
        state = model.state_dict(keep_vars=True)
        unread = [
            n for n in state if n in self.saved and not hasattr(state[n], "_is_hf_initialized")
        ]
        if unread:
            raise ValueError(f"the checkpoint lacks {listed(unread)}, which its config lists")
        return model

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if "eval" in vars(model):
            self._require_all_read(model)
        state = model.state_dict(keep_vars=True)
        for name in self.saved & state.keys():
            state[name].requires_grad_(False)
        # With these, transformers refuses `half()` and the like.
        for name in ("is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        restoring.finish(model)
        return model


def attach(model: nn.Module) -> None:
    _untie(model)
    vars(model)["hf_quantizer"] = Quantizer(Config())


_tables = importlib.import_module("transformers.quantizers.auto")
_tables.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Config
_tables.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
