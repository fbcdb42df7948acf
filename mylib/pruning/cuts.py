"""Cutting tensors, the layers that hold them and an optimizer's state."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core import compat, layers
from .._model.state import Stored, stored_tensors
from ..correlation import CorrBlock, SpatialCorrelationSampler
from ..lstm import (
    GRU,
    LSTM,
    GRUCell,
    LSTMCell,
    QuantizedGRU,
    QuantizedGRUCell,
    QuantizedLSTM,
    QuantizedLSTMCell,
)
from ..quantization import FakeQuantize
from .attributes import assign

QUANTIZED_RNNS = QuantizedLSTM, QuantizedLSTMCell, QuantizedGRU, QuantizedGRUCell
Shape = tuple[int, ...]


class AxisCut(NamedTuple):
    """The positions that one axis of a tensor keeps.

    `keep` usually has one row. A grouped convolution's weight has a row for each group, that is
    for each equal block of axis 0, since the groups may keep different positions.
    """

    axis: int
    keep: list[list[int]]


class Round(NamedTuple):
    """One shrinking of a model: cuts by tensor name, and (before, after) of other values."""

    tensors: dict[str, list[AxisCut]]
    attributes: dict[str, tuple[int, int]]
    # Fields of transformers' configs. The default serves pickles from before there were any.
    config: dict[str, tuple[Any, Any]] = {}  # noqa: RUF012


def cut_shape(shape: Shape, cuts: Iterable[AxisCut]) -> Shape:
    kept = {cut.axis: len(cut.keep[0]) for cut in cuts}
    return tuple(kept.get(axis, size) for axis, size in enumerate(shape))


def cut_tensor(tensor: Tensor, cuts: Iterable[AxisCut]) -> Tensor:
    """Return a cut copy of `tensor`, channels_last if it was."""
    result = tensor.detach()
    # Axis 0 goes last, while the blocks of the other cuts are still where they were.
    for axis, keep in sorted(cuts, reverse=True):
        rows = torch.tensor(keep, device=tensor.device)
        pairs = zip(result.chunk(len(keep)), rows, strict=True)
        blocks = [block.index_select(axis, row) for block, row in pairs]
        result = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if layout and tensor.stride(1) == 1 and tensor.stride(-1) != 1:
        return result.to(memory_format=layout)
    return result


def uncut_tensor(whole: Tensor, part: Tensor, cuts: Iterable[AxisCut]) -> Tensor:
    """Return a copy of `whole` that has the values of `part` in the places that the cuts keep."""
    places = cut_tensor(torch.arange(whole.numel(), device=whole.device).view(whole.shape), cuts)
    flat = whole.detach().flatten().clone()
    flat[places.flatten()] = part.detach().flatten()
    return torch.empty_like(whole).copy_(flat.view(whole.shape))


def _stored(module: Any, name: str) -> Any:
    """A layer's tensor as it is stored. Reading it through a quantizer would be observed."""
    if parametrize.is_parametrized(module, name):
        return module.parametrizations[name].original
    return getattr(module, name, None)


def _agree(module: nn.Module, size: int, *names: str) -> int:
    for name in names:
        tensor = _stored(module, name)
        if tensor is not None and len(tensor) != size:
            raise ValueError(f"it would have {size} channels, but {len(tensor)} in its {name}")
    return size


def _resize_linear(layer: nn.Linear) -> None:
    layer.out_features, layer.in_features = _stored(layer, "weight").shape
    _agree(layer, layer.out_features, "bias")


def _resize_convolution(layer: Any) -> None:
    rows, per_group = _stored(layer, "weight").shape[:2]
    old_rows, old_columns = layer.out_channels, layer.in_channels
    if layer.transposed:
        old_rows, old_columns = old_columns, old_rows
    if layer.groups > 1 and layer.groups == old_columns:  # Depthwise: whole groups go.
        layer.groups = max(1, rows * layer.groups // old_rows)
    if rows % layer.groups:
        raise ValueError(f"{rows} channels do not divide into its {layer.groups} groups")
    widths = (rows, per_group * layer.groups)
    layer.in_channels, layer.out_channels = widths if layer.transposed else widths[::-1]
    _agree(layer, layer.out_channels, "bias")


def _resize_norm(layer: Any) -> None:
    weight = _stored(layer, "weight")
    size = len(layer.running_mean if weight is None else weight)
    layer.num_features = _agree(layer, size, "bias", "running_mean", "running_var")


def _resize_prelu(layer: nn.PReLU) -> None:
    layer.num_parameters = _stored(layer, "weight").numel()


def _resize_embedding(layer: nn.Embedding | nn.EmbeddingBag) -> None:
    layer.embedding_dim = _stored(layer, "weight").size(1)


def _resize_rnn(layer: Any) -> None:
    gates = {"LSTM": 4, "GRU": 3}.get(layer.mode, 1)
    rows, layer.input_size = _stored(layer, "weight_ih_l0").shape
    layer.hidden_size = rows // gates
    _agree(
        layer,
        rows,
        *filter(re.compile(r"(weight|bias)_[ih]h_l\d+(_reverse)?").fullmatch, dir(layer)),
    )


def _resize_rnn_cell(layer: nn.RNNCellBase) -> None:
    layer.input_size, layer.hidden_size = layer.weight_ih.size(1), layer.weight_hh.size(1)
    _agree(layer, len(layer.weight_ih), "weight_hh", "bias_ih", "bias_hh")


# Each sets a layer's width attributes from its tensors, once they are cut.
_RESIZE: dict[Any, Callable[[Any], None]] = {
    nn.Linear: _resize_linear,
    **dict.fromkeys(layers.CONVOLUTIONS, _resize_convolution),
    **dict.fromkeys(layers.RUNNING_NORMS, _resize_norm),
    nn.PReLU: _resize_prelu,
    nn.Embedding: _resize_embedding,
    nn.EmbeddingBag: _resize_embedding,
    nn.RNNBase: _resize_rnn,
    nn.RNNCellBase: _resize_rnn_cell,
}


# Their integers count no channels that can be cut.
_WITHOUT_WIDTHS = CorrBlock, SpatialCorrelationSampler, *QUANTIZED_RNNS


def resizes_itself(module: nn.Module) -> bool:
    """Whether a module's width attributes are known, and need not be looked for."""
    known = *_RESIZE, nn.GroupNorm, LSTM, LSTMCell, GRU, GRUCell, FakeQuantize, *_WITHOUT_WIDTHS
    return isinstance(module, known)


def _resize_own_lstm(model: nn.Module) -> None:
    """mylib's LSTM and its cells hold no tensors themselves: their sizes follow their Linears."""
    for module in reversed(list(model.modules())):
        if isinstance(module, LSTMCell):
            gates = [each for each in module.igates.modules() if isinstance(each, nn.Linear)]
            if gates:
                module.input_size = gates[0].in_features
                module.hidden_size = sum(gate.out_features for gate in gates) // 4
        elif isinstance(module, LSTM):
            cell = next(each for each in module.modules() if isinstance(each, LSTMCell))
            module.input_size, module.hidden_size = cell.input_size, cell.hidden_size


def refresh_rnn_weights(model: nn.Module) -> None:
    """Point the list of weights that each recurrent layer caches at its current tensors."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            with torch.no_grad():  # A cached tensor with a grad_fn would break deepcopy.
                compat.refresh_rnn_cache(module)


def cut_model(model: nn.Module, cuts: Round) -> None:
    """Give the modules new, cut tensors and widths. The old tensors are not touched."""
    stored = stored_tensors(model)
    for name, tensor_cuts in cuts.tensors.items():
        stored[name].replace(cut_tensor(stored[name].tensor, tensor_cuts))
    for name, (_, value) in cuts.attributes.items():
        assign(model, name, value)
    resize_layers(model, cuts.tensors)


def resize_layers(model: nn.Module, names: Iterable[str]) -> None:
    """Set the width attributes of torch's and mylib's layers that hold these tensors."""
    stored = stored_tensors(model)
    owners = {module: name for name in names for module, _ in stored[name].owners}
    for module in filter(parametrize.is_parametrized, model.modules()):
        chains: Any = module.parametrizations
        for chain in owners.keys() & chains.values():
            owners[module] = owners[chain]
    for module, name in owners.items():
        try:
            for kind in type(module).__mro__:
                if kind in _RESIZE:
                    _RESIZE[kind](module)
        except ValueError as error:
            raise ValueError(f"the cuts do not fit the layer of '{name}': {error}") from None
    _resize_own_lstm(model)


def cut_in_place(
    model: nn.Module, rounds: list[Round], optimizers: Iterable[torch.optim.Optimizer] = ()
) -> None:
    """Cut a model for good. Parameters keep their identity, so optimizers go on updating them.

    Whatever can fail comes before the first write to a tensor or an optimizer, so a `Snapshot`
    is enough to undo a failed call.
    """
    before = stored_tensors(model)
    history = {
        name: [each.tensors[name] for each in rounds if name in each.tensors] for name in before
    }
    history = {name: cuts for name, cuts in history.items() if cuts}
    gradients = {name: _cut_gradient(before[name].tensor, history[name]) for name in history}
    states = [
        (state, _cut_state(state, name, before[name].tensor, history[name]))
        for optimizer in optimizers
        for name in history
        if (state := _state_of(optimizer, before[name].tensor))
    ]
    for each in rounds:
        cut_model(model, each)
    after = stored_tensors(model)
    for name in history:
        _adopt(before[name], after[name].tensor, gradients[name])
    for state, entries in states:
        state.update(entries)
    refresh_rnn_weights(model)


def _state_of(optimizer: torch.optim.Optimizer, tensor: Tensor) -> dict[str, Any] | None:
    if isinstance(optimizer, torch.optim.LBFGS) and optimizer.state:
        raise ValueError("optimizer: LBFGS keeps a flattened history that cannot be cut")
    return optimizer.state.get(tensor)


def _cut_gradient(tensor: Tensor, history: list[list[AxisCut]]) -> Tensor | None:
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is None or gradient.is_sparse:
        return None
    for cuts in history:
        gradient = cut_tensor(gradient, cuts)
    return gradient


def _cut_state(
    state: dict[str, Any], name: str, parameter: Tensor, history: list[list[AxisCut]]
) -> dict[str, Tensor]:
    entries = {}
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.numel() == 1:
            continue
        # Factored statistics, such as Adafactor's, have size 1 on some axes.
        sizes = zip(value.shape, parameter.shape, strict=False)
        if value.dim() != parameter.dim() or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"optimizer: cannot cut the state '{key}' of '{name}', whose shape "
                f"{tuple(value.shape)} does not follow the parameter's {tuple(parameter.shape)}"
            )
        for cuts in history:
            value = cut_tensor(value, [cut for cut in cuts if value.size(cut.axis) > 1])
        entries[key] = value
    return entries


def _adopt(old: Stored, new: Tensor, gradient: Tensor | None) -> None:
    """Move the data of a temporary parameter into the original object, and put that back."""
    parameter = old.tensor
    if not isinstance(parameter, nn.Parameter) or parameter.is_inference():
        return  # No optimizer holds it, so the new one can stay.
    parameter.grad = None
    if parameter.is_floating_point():
        # While the last loss is alive, autograd remembers the old shape. It forgets only on a
        # change of dtype or device.
        other = torch.float32 if parameter.dtype == torch.float64 else torch.float64
        parameter.data = new.new_empty(0, dtype=torch.half if new.is_mps else other)
    parameter.data = new.data
    parameter.grad = gradient
    for module, attribute in old.owners:
        compat.parameters_of(module)[attribute] = parameter
