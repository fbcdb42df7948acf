"""What a converted model is besides its tensors, as compressed JSON in one more tensor.

That is which layers were converted, and where the quantizers of activations apply. It does not
depend on calibration, whose choices are in each layer's own tensors.
"""

import json
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._model import restoring
from ..._model.pretrained import MAX_BYTES
from ..._model.state import join
from ..integer import legacy, products
from ..integer.choices import Choice, Options
from ..integer.layers import Integer, IntegerConv, IntegerLinear, Quantize
from ..integer.norms import FoldedNorm
from . import attention, kinds
from .sites import OwnCode, Scope, Site, SiteAfterFloat

NAME = "quantization_layout"
VERSION = 1
_ROLES = ("input", "output", "tied")


class _Writer:
    def __init__(self, model: nn.Module) -> None:
        self.paths = {module: path for path, module in model.named_modules()}
        self.codes: dict[OwnCode, int] = {}

    def path(self, module: nn.Module) -> str:
        if module not in self.paths:
            raise ValueError(
                "this part of a model was quantized together with the rest: save the whole model"
            )
        return self.paths[module]

    def site(self, site: Site | None) -> Any:
        return site and [self.path(site.quantizer), site.repeats, type(site) is SiteAfterFloat]

    def code(self, code: OwnCode | None) -> int | None:
        return code and self.codes.setdefault(code, len(self.codes))  # type: ignore[return-value]

    def layer(self, layer: Any) -> dict[str, Any]:
        related = {role: layer.related[role] for role in _ROLES if role in layer.related}
        if layer.levels is not None and related.get("tied") not in self.paths:
            related.pop("tied", None)
        entry = {"shape": layer.shape, "options": layer.options, "is_plain": layer.is_plain}
        if isinstance(layer, IntegerConv):
            ranges = {name: each.levels for name, each in layer.quantizers.items()}
            entry |= {"inner": layer.inner, "groups": layer.groups, "quantizers": ranges}
        return entry | {"related": {role: self.path(each) for role, each in related.items()}}

    def document(self) -> dict[str, Any]:
        found: dict[str, Any] = {"version": VERSION, "layers": {}, "hooks": [], "scopes": []}
        for key, kind in (("attention", attention.SplitAttention), ("norms", FoldedNorm)):
            found[key] = [path for module, path in self.paths.items() if isinstance(module, kind)]
        for module, path in self.paths.items():
            if isinstance(module, Integer):
                found["layers"][path] = self.layer(module)
            scopes = {each.name: each for each in vars(module).values() if isinstance(each, Scope)}
            for hook, _ in compat.all_forward_hooks(module):
                owner, name = getattr(hook, "__self__", None), getattr(hook, "__name__", "")
                if isinstance(owner, Site):
                    found["hooks"].append([path, name, self.site(owner)])
                elif isinstance(owner, OwnCode) and name in ("pause", "resume"):
                    found["hooks"].append([path, name, self.code(owner)])
                elif isinstance(owner, OwnCode):  # A pickle of mylib 0.2 that has not run yet.
                    scopes.setdefault("forward", Scope(module, "forward", owner))
            for name, scope in scopes.items():
                ends = self.site(scope.before), self.site(scope.after)
                found["scopes"].append([path, name, self.code(scope.code), *ends])
        found["codes"] = [
            [code.path, code.counts, [[*key, self.site(site)] for key, site in code.sites.items()]]
            for code in self.codes
        ]
        return found


def _encoded(model: nn.Module) -> Tensor:
    text = json.dumps(_Writer(model).document(), separators=(",", ":"))
    return torch.tensor([*zlib.compress(text.encode())], dtype=torch.uint8, device="cpu")


def _keep_own(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The layout describes the model that has it, whatever checkpoint that loads."""
    state[prefix + NAME] = model.get_buffer(NAME)


def record(model: nn.Module) -> None:
    if layer := next((each for each in model.modules() if isinstance(each, Integer)), None):
        model.register_buffer(NAME, _encoded(model).to(layer.like.device))
        model.register_load_state_dict_pre_hook(_keep_own)


def _finish(model: nn.Module) -> None:
    """A loader may have left layers out, or have put the model under another head."""
    for path, layer in model.named_modules():
        if isinstance(layer, Integer) and not layer.fits_choice():
            raise ValueError(f"the checkpoint is damaged: the tensors of {path!r} do not agree")
    for module in [each for each in model.modules() if NAME in vars(each)]:
        delattr(module, NAME)
        record(module)


class _Reader:
    def __init__(self, find: restoring.Find, state: restoring.State, root: str) -> None:
        self._find, self._state, self._root = find, state, root
        self._quantizers: dict[str, Quantize] = {}

    def name(self, path: str) -> str:
        return join(self._root, path).rstrip(".")

    def find(self, path: str) -> Any:
        return self._quantizers.get(path) or self._find(self.name(path))

    def blank(self, path: str, name: str) -> Tensor | None:
        saved = self._state.get(join(self.name(path), name))
        return None if saved is None else torch.empty_like(saved, device="meta")

    def site(self, entry: Any) -> Any:
        if entry and (quantizer := self.find(entry[0])):
            return (SiteAfterFloat if entry[2] else Site)(quantizer, entry[1])
        return None

    def layer(self, path: str, layer: Any, entry: dict[str, Any]) -> None:
        aware, shape = kinds.aware_class(layer), tuple(entry["shape"])
        if aware is None or isinstance(layer, Integer):
            raise ValueError(f"{path!r} must be a float layer, and is a {type(layer).__name__}")
        kind = next(each for base, each in kinds.INTEGER.items() if issubclass(aware, base))
        kinds.fix_computed_tensors(layer)
        if kind is IntegerLinear:
            layer.transposed = kinds.is_transposed_linear(layer)
        elif kind is IntegerConv and "groups" in entry:
            layer.groups, layer.inner = entry["groups"], tuple(entry["inner"])
            layer.quantizers = nn.ModuleDict()
        matrix = products.swapped(layer, layer.weight)
        if matrix.shape != shape:
            raise ValueError(
                f"the checkpoint is for another model: {path!r} has shape {tuple(matrix.shape)}, "
                f"not {shape}. A pruned model needs load_quantized, or its plan applied first"
            )
        kinds.change_class(layer, kind, type(layer) if kinds.has_own_forward(layer) else None)
        for name in ("levels", "scale", "bias") if hasattr(layer, "bias") else ("levels", "scale"):
            if name == "bias":
                del layer.bias
            layer.register_buffer(name, self.blank(path, name))
        compat.parameters_of(layer).pop("weight", None)
        compat.buffers_of(layer).pop("weight", None)
        lacks = layer.levels is None or layer.scale is None
        if (lacks and "tied" not in entry["related"]) or getattr(layer, "bias", 0) is None:
            raise ValueError(f"the checkpoint is not whole: it lacks tensors of {path!r}")
        layer.register_buffer("like", matrix.new_empty(0), persistent=False)
        layer.shape, layer.options = shape, Options(*entry["options"])
        layer.is_plain, layer.related = entry["is_plain"], {}
        if kind is IntegerLinear:
            layer.out_features, layer.in_features = shape
        layer.start_with(Choice(8), torch.device("meta"))
        for name, ends in entry.get("quantizers", {}).items():
            place = join(path, f"quantizers.{name}")
            tensors: Any = [self.blank(place, each) for each in ("scale", "zero_point")]
            if None in tensors:
                raise ValueError(f"the checkpoint is not whole: it lacks tensors of {place!r}")
            layer.quantizers[name] = Quantize(tuple(ends), tensors[0], tensors[1], True)
            self._quantizers[place] = layer.quantizers[name]

    def sites(self, document: dict[str, Any]) -> None:
        codes = []
        for path, counts, sites in document["codes"]:
            codes.append(code := OwnCode(path))
            found = {(name, number): self.site(site) for name, number, site in sites}
            code.counts, code.sites = counts, {key: site for key, site in found.items() if site}
        for path, name, number, before, after in document["scopes"]:
            if (module := self.find(path)) is not None:
                scope = Scope(module, name, None if number is None else codes[number])
                scope.before, scope.after = self.site(before), self.site(after)
                scope.install()
        for path, name, entry in document["hooks"]:
            if (module := self.find(path)) is None:
                continue
            if name == "pause":
                module.register_forward_pre_hook(codes[entry].pause, prepend=True)
            elif name == "resume":
                module.register_forward_hook(codes[entry].resume, always_call=True)
            elif (site := self.site(entry)) and name == "before":
                module.register_forward_pre_hook(site.before)
            elif site:
                module.register_forward_hook(site.after)

    def read(self, document: dict[str, Any]) -> None:
        for path in document["attention"]:
            attention.split(self.find(path))
        entries = {path: self.find(path) for path in document["layers"]}
        layers = {path: layer for path, layer in entries.items() if layer is not None}
        for path, layer in layers.items():
            self.layer(path, layer, document["layers"][path])
        for path, layer in layers.items():
            for role, other in document["layers"][path]["related"].items():
                if (module := self.find(other)) is None:
                    raise ValueError(f"{path!r} needs {other!r}: load the class that was saved")
                layer.related[role] = module
        for norm in map(self.find, document["norms"]):
            if hasattr(norm, "running_var"):
                norm.__class__ = FoldedNorm
        self.sites(document)
        if (root := self.find("")) is not None:
            for module in root.modules():
                attention.keep_dense(module)
                attention.keep_calling_layers(module)
            root.register_load_state_dict_pre_hook(legacy.upgrade_checkpoint)
            vars(root)[NAME] = None


def _decoded(layout: Tensor) -> dict[str, Any]:
    try:
        content = zlib.decompressobj().decompress(bytes(layout.tolist()), MAX_BYTES)
        document: dict[str, Any] = json.loads(content)
        version = document["version"]
    except (ValueError, TypeError, KeyError, zlib.error):
        raise ValueError(f"the checkpoint's {NAME} is damaged, as by a cast to float") from None
    if version != VERSION:
        raise ValueError(
            f"the checkpoint's {NAME} has version {version!r}, and this mylib reads {VERSION}. "
            "Upgrade mylib"
        )
    return document


def _restore(find: restoring.Find, state: restoring.State) -> None:
    names = [key.rpartition(".") for key in state]
    # The outermost ones. transformers' files have one for the model that was saved.
    roots = [path for path, _, name in names if name == NAME]
    for root in [""] if "" in roots else roots:
        document = _decoded(state[join(root, NAME)])
        try:
            _Reader(find, state, root).read(document)
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"the checkpoint's {NAME} is damaged: {error!r}") from error
    if not roots and any(name == "levels" for _, _, name in names):
        raise ValueError(
            f"the checkpoint has no {NAME}: it is a part of one, or from mylib 0.2. Prepare and "
            "convert a model as it was, and give it to load_state_dict"
        )


def _extras(model: nn.Module) -> dict[str, Tensor]:
    for path, module in model.named_modules():
        if isinstance(module, Integer):
            return {NAME: _encoded(model), join(path, "weight"): restoring.marker()}
    return {}


restoring.FAMILIES["quantization"] = restoring.Family(_restore, _extras, _finish)
