"""`load_quantized`."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._model import pretrained, restoring


def _tensors(source: Any) -> Mapping[str, Tensor]:
    if isinstance(source, str | os.PathLike):
        import safetensors.torch

        try:
            source = safetensors.torch.load_file(source)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{source} is cut short, or no safetensors file: {error}") from None
    if not isinstance(source, Mapping):
        kind = type(source).__name__
        raise TypeError(f"source must be a state_dict or a safetensors file, got {kind}")
    if not any(isinstance(value, Tensor) for value in source.values()):
        raise ValueError("the checkpoint holds no tensors: pass the state_dict itself")
    return source


def _from_folder(model_class: Any, folder: Any, options: dict[str, Any]) -> Any:
    config, _ = pretrained.read_config(model_class, folder, options)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") != "mylib":
        raise ValueError(f"the config in {folder} is not that of a model that mylib quantized")
    import safetensors

    loaders = [load for field, load in pretrained.LOADERS.items() if hasattr(config, field)]
    try:
        if loaders:
            return loaders[0](model_class, folder, **options)
        return model_class.from_pretrained(folder, **options)
    except safetensors.SafetensorError as error:
        raise ValueError(f"the weights in {folder} are cut short or damaged: {error}") from None


def load_quantized(model_class: Any, folder: Any, **options: Any) -> Any:
    """Load a model that `quantize`, `convert_qat` or `quantize_rnn` made. It needs no data.

    Args:
        model_class: A model class of transformers, or an Auto class. Or any model as it was before
            it was quantized, with any weights and on the meta device too. That is changed in place,
            and keeps its dtype. If it was pruned, apply its plan first.
        folder: With a class, what `save_pretrained` wrote, pruned or not, or its name on the hub.
            With a model, the quantized one's `state_dict` or a safetensors file of that.
        **options: With a class, for `from_pretrained`.

    Returns:
        The quantized model, in eval mode.

    Raises:
        ValueError: If the checkpoint is damaged, newer or for another model. A model that was
            passed is then as it was.

    Example:
        >>> small = quantize(nn.Linear(64, 4), [torch.randn(32, 64)])  # doctest: +ELLIPSIS
        quantize, ...
        >>> loaded = load_quantized(nn.Linear(64, 4, device="meta"), small.state_dict())
        >>> torch.equal(loaded(torch.ones(64)), small(torch.ones(64)))
        True
    """
    if not isinstance(model_class, nn.Module):
        return _from_folder(model_class, folder, options)
    if options:
        raise TypeError(f"{', '.join(options)} is for from_pretrained, and a model was given")
    restoring.load(model_class, _tensors(folder))
    return model_class
