"""transformers' models and configs, without importing that library."""

import base64
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .state import join

MAX_BYTES = 256 * 2**20
_REGISTRY = "transformers.quantizers.auto"
# For a config's field, what loads the folders that have it.
LOADERS: dict[str, Callable[..., Any]] = {}


def is_config(value: Any) -> bool:
    return hasattr(value, "to_dict") and hasattr(value, "save_pretrained")


def is_owner(module: nn.Module) -> bool:
    return hasattr(type(module), "save_pretrained") and is_config(vars(module).get("config"))


def owners(model: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost modules that `save_pretrained` stores together with a config."""
    if is_owner(model):
        yield path, model
    else:
        for name, child in model.named_children():
            yield from owners(child, join(path, name))


def packed(content: bytes) -> str:
    """For a config, whose JSON would take a line for every number."""
    return base64.b64encode(zlib.compress(content)).decode()


def unpacked(text: Any, field: str) -> bytes:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES + 1)
    except (TypeError, ValueError, zlib.error):
        raise ValueError(f'"{field}" in the config is damaged') from None


def read_config(model_class: Any, folder: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The folder's config, and those of `from_pretrained`'s options that did not go into it."""
    library = sys.modules.get("transformers")
    if not (library and isinstance(model_class, type) and hasattr(model_class, "from_pretrained")):
        raise TypeError(f"model_class must be a model class of transformers, got {model_class!r}")
    reader = getattr(model_class, "config_class", None) or library.AutoConfig
    return reader.from_pretrained(folder, return_unused_kwargs=True, **options)  # type: ignore[no-any-return]


def _interface() -> Any:
    """Importing it registers mylib's quantizer."""
    return importlib.import_module(f"{__package__}.hf_quantizer")


def make_savable(model: nn.Module) -> None:
    """Lets `save_pretrained` write the quantized models of transformers that `model` holds."""
    kind: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        if isinstance(module, kind):
            _interface().attach(module)


class _AfterImport:
    """Registers the quantizer as soon as transformers has made its table of them."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                run(module)
                _interface()

            spec.loader.exec_module = exec_module
        return spec


def register_quantizer() -> None:
    if _REGISTRY in sys.modules:
        _interface()
    else:
        sys.meta_path.insert(0, _AfterImport())
