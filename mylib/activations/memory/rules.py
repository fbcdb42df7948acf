"""Which of a model's calls get a recipe. Each rule runs its call, and notes what it learns.

Most calls are taken as the model makes them, which costs little. A few hide their steps, such as
dropout's mask or autocast's copies, and only those are followed operator by operator.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core import backend, compat
from ..._core.operator import OPERATORS, Operator
from ..norms import native
from ..norms.calls import METADATA_OPS, Args
from ..norms.ops import norm_act
from ..ops import activate
from ..overwrite import activate_in_place
from . import replays
from .cross_entropy import cross_entropy
from .inside import Inside, note_cast
from .nodes import View, geometry_of
from .storages import StorageTracker, fills_storage, is_large, is_plain

Rule = Callable[[StorageTracker, Any, Args, dict[str, Any]], Any]

_ARITHMETIC = "add sub mul div neg multiply divide true_divide __rsub__"
_ACTIVATIONS = """
    relu relu6 leaky_relu hardtanh hardswish hardsigmoid silu gelu mish elu selu celu softplus
    sigmoid tanh clamp clip clamp_min clamp_max square pow __pow__ exp erf addcmul
"""
_REARRANGEMENTS = """
    cat concat concatenate stack pad roll pixel_shuffle pixel_unshuffle channel_shuffle
    repeat_interleave contiguous clone reshape flatten glu
"""
_PRODUCTS = """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    matmul __matmul__ mm bmm addmm baddbmm einsum
"""
_OWN = """
    activation activation_with_bits fake_quantize dynamic_fake_quantize round_ste clamp_ste
    binarize_ste widen_channels
"""


def _named(names: str, owners: tuple[Any, ...] = (torch, Tensor, functional)) -> Iterator[Any]:
    for name in names.split():
        yield from (getattr(owner, name) for owner in owners if hasattr(owner, name))


def _in_place_variants() -> Iterator[tuple[Any, Any]]:
    """Functions, each with the one that does the same in place."""
    for name in f"{_ARITHMETIC} {_ACTIVATIONS}".split():
        for owner in (torch, Tensor, functional):
            if hasattr(owner, name) and hasattr(Tensor, f"{name}_"):
                yield getattr(owner, name), getattr(Tensor, f"{name}_")


_IN_PLACE = {
    plain: in_place for plain, in_place in _in_place_variants() if plain is not functional.relu
}
_OUT_OF_PLACE = {
    getattr(owner, f"{name}_"): getattr(owner, name)
    for name in f"{_ARITHMETIC} {_ACTIVATIONS}".split()
    for owner in (torch, Tensor)
    if hasattr(owner, f"{name}_") and hasattr(owner, name)
}
_NEVER_CAST = set(_named(_ARITHMETIC))


def unknown(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _inside(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return compat.dispatched_to(Inside(tracker), func, args, kwargs)


def _all_of(dtype: torch.dtype, args: Args, kwargs: dict[str, Any]) -> bool:
    first = args[0] if isinstance(args[0], list | tuple) else ()
    values = (*args, *first, *kwargs.values())
    return all(value.dtype is dtype for value in values if isinstance(value, Tensor))


def _in_place(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    return func(*args, **kwargs | {"inplace": True})


def _again(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """The recipe is the call itself."""
    if kwargs.get("inplace"):
        replay = func, args[1:], kwargs | {"inplace": False}, functools.partial(_in_place, func)
        return _overwriting(tracker, func, args, kwargs, *replay)
    result = func(*args, **kwargs)
    if not args or "out" in kwargs or not is_large(result):
        return result
    first, is_uniform = args[0], _all_of(result.dtype, args, kwargs)
    if is_plain(first) and first.untyped_storage() is result.untyped_storage():
        return result
    if is_uniform or func in _NEVER_CAST or not compat.any_autocast():
        in_place = (
            functools.partial(_in_place, func) if "inplace" in kwargs else _IN_PLACE.get(func)
        )
        fits = (
            in_place
            and is_uniform
            and is_large(first)
            and geometry_of(first) == geometry_of(result)
        )
        node = tracker.record(result, func, args, kwargs, in_place=in_place if fits else None)
        if node and type(first) in (list, tuple):
            node.pieces = [weakref.ref(piece) for piece in first]
    return result


def _overwriting(
    tracker: StorageTracker,
    func: Any,
    args: Args,
    kwargs: dict[str, Any],
    plain: Any,
    rest: Args,
    keywords: dict[str, Any],
    in_place: Any,
) -> Any:
    """For a call that turns its first argument x into `plain(x, *rest, **keywords)`."""
    x = args[0] if args else None
    node = tracker.node_of(x) if is_large(x) and fills_storage(x) else None
    if x is not None and node is not None and node.is_borrowed:
        tracker.give_back(node, x)
    result = func(*args, **kwargs)
    if node is None or node.kept is not None or x is None:
        return result
    tracker.forget(x)
    others = [each for each in (*rest, *keywords.values()) if isinstance(each, Tensor)]
    if not all(is_plain(t) and t.untyped_storage() is not x.untyped_storage() for t in others):
        return result
    # Where backward needs x as it was, autograd has saved a copy.
    copies = tracker.saved_besides(x, *others)
    if len(copies) == 1 and (copies[0].dtype, geometry_of(copies[0])) == (x.dtype, geometry_of(x)):
        tracker.move(node, copies[0])
    if _all_of(x.dtype, args, kwargs):
        tracker.record(x, plain, (View(node, geometry_of(x)), *rest), keywords, in_place=in_place)
    return result


def _again_in_place(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return _overwriting(tracker, func, args, kwargs, _OUT_OF_PLACE[func], args[1:], kwargs, func)


def _upsampling(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return (_again if kwargs.get("mode") == "nearest" else unknown)(tracker, func, args, kwargs)


def _cast(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    result = func(*args, **kwargs)
    if result is not args[0]:
        note_cast(tracker, args[0], result)
    return result


def _norm(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return (_inside if compat.any_autocast() else _again)(tracker, func, args, kwargs)


def _product(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """It never runs twice, but the copies that it makes of its arguments may."""
    copies = (
        func is functional.linear and args and is_large(args[0]) and not args[0].is_contiguous()
    )
    return (_inside if copies or compat.any_autocast() else unknown)(tracker, func, args, kwargs)


def _dropout(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    is_idle = kwargs.get("p") == 0 or kwargs.get("training") is False
    return (unknown if is_idle else _inside)(tracker, func, args, kwargs)


def _attention(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    drops = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    return (_inside if drops or compat.any_autocast() else unknown)(tracker, func, args, kwargs)


def _batch_norm(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if not kwargs["training"]:
        return (_inside if compat.any_autocast() else _again)(tracker, func, args, kwargs)
    result = func(*args, **kwargs)
    inputs = args[0], kwargs["weight"], kwargs["bias"]
    if is_large(result) and tracker.pending and all(t is None or is_plain(t) for t in inputs):
        statistics = tracker.saved_besides(*args, *inputs)[:2]
        if [t.shape for t in statistics] != [result.shape[1:2]] * 2:
            return result
        if replay := replays.batch_norm(
            torch.batch_norm, kwargs["eps"], result, *inputs, *statistics
        ):
            tracker.record(result, replay, (*inputs, *map(tracker.kept, statistics)))
    return result


def _max_pool(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Pooling again would take as long as a convolution, but the indices need few bits."""
    result = func(*args, **kwargs)
    for indices in tracker.saved_besides() if args else ():
        if indices.dtype is torch.int64 and (node := tracker.node_of(indices)):
            plane = args[0].shape[-3 if func is functional.max_pool3d else -2 :].numel()
            node.narrow = torch.int16 if plane <= 2**15 else torch.int32 if plane <= 2**31 else None
    return result


def _on_backend(name: str, function: Any, *args: Any) -> Tensor:
    if name != backend.current():
        with backend.overridden(name):
            return _on_backend(name, function, *args)
    result = function(*args)
    return result if isinstance(result, Tensor) else result[0]


def _own(function: Any) -> Callable[..., Tensor]:
    return functools.partial(_on_backend, backend.current(), function)


def _operator(
    operator: Operator, tracker: StorageTracker, func: Any, args: Args, kwargs: Any
) -> Any:
    if kwargs:
        return func(*args, **kwargs)
    outputs = operator(*args)  # The short route, as without a mode.
    result = outputs if isinstance(outputs, Tensor) else outputs[0]
    if operator is norm_act and is_large(result):
        tracker.record(
            result, _own(norm_act), (*args[:3], *map(tracker.kept, outputs[1:]), *args[5:])
        )
    elif operator.name in _OWN.split() and is_large(result):
        tracker.record(result, _own(operator), args)
    return outputs


def _own_in_place(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return _overwriting(tracker, func, args, kwargs, _own(activate), args[1:2], {}, None)


def fused_norm(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    normed, _ = results = func(*args)
    kernels, kind = args[1].kernels, args[1].kind
    if is_large(normed.result):
        replay = functools.partial(native.again, kernels) if kernels else _own(norm_act)
        statistics = map(tracker.kept, normed.tensors[3:])
        arguments = *normed.tensors[:3], *statistics, normed.groups, normed.eps, kind
        tracker.record(normed.result, replay, arguments)
    return results


def exposing(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """The call lets memory be written without its version changing."""
    for value in (*args, *kwargs.values()):
        for each in value if isinstance(value, list | tuple) else (value,):
            if is_plain(each):
                tracker.expose(each)
    result = func(*args, **kwargs)
    if is_plain(result):
        tracker.expose(result)
    return result


_EXPOSING = """
    numpy __array__ __dlpack__ data_ptr set_ unsafe_chunk unsafe_split unsafe_split_with_sizes
"""
_VIEWS = "view view_as permute transpose t unsqueeze squeeze expand chunk split unbind detach"
# None marks what saves nothing, or else runs a backward pass of its own.
_RULES: dict[Any, Rule | None] = {
    **dict.fromkeys((*METADATA_OPS, *_named(_VIEWS))),
    **dict.fromkeys((torch.autograd.grad, torch.autograd.backward, Tensor.backward)),
    **dict.fromkeys(_named(f"{_ARITHMETIC} {_ACTIVATIONS} {_REARRANGEMENTS}"), _again),
    **dict.fromkeys(_OUT_OF_PLACE, _again_in_place),
    **dict.fromkeys(_named("to type type_as float half bfloat16", (Tensor,)), _cast),
    **dict.fromkeys(_named("layer_norm group_norm"), _norm),
    **dict.fromkeys(_named("instance_norm rms_norm multi_head_attention_forward"), _inside),
    **dict.fromkeys((torch.batch_norm, torch.native_dropout), _inside),
    **dict.fromkeys(_named("dropout dropout1d dropout2d dropout3d"), _dropout),
    **dict.fromkeys(_named(_PRODUCTS), _product),
    **dict.fromkeys(_named("max_pool2d max_pool3d", (functional,)), _max_pool),
    **dict.fromkeys(_named(_EXPOSING, (torch, Tensor)), exposing),
    Tensor.data.__get__: exposing,  # type: ignore[attr-defined]
    Tensor.data.__set__: exposing,  # type: ignore[attr-defined]
    Tensor.__cuda_array_interface__.__get__: exposing,  # type: ignore[attr-defined]
    functional.batch_norm: _batch_norm,
    functional.cross_entropy: cross_entropy,
    functional.interpolate: _upsampling,
    functional.scaled_dot_product_attention: _attention,
    activate_in_place: _own_in_place,
}


@functools.lru_cache(maxsize=4096)
def rule_for(func: Any) -> Rule | None:
    if func in _RULES:
        return _RULES[func]
    for operator in OPERATORS.values():
        if func is operator.op:
            return functools.partial(_operator, operator)
    # Collectives and other libraries' operators need not count what they overwrite.
    home = getattr(func, "__module__", None) or ""
    is_foreign = ".ops." in home.replace("_", "") and not home.endswith((".aten", ".mylib"))
    return exposing if is_foreign or home.startswith("torch.distributed") else unknown
