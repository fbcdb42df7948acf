"""Every private name of torch that mylib uses. `make lint` forbids them in other files.

Each is looked up once, here. If a torch lacks one, a public route takes its place: that costs
speed, or one feature with a clear error, and never the import or a right result.
"""

import contextlib
import copy
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# What the absence of each name costs, and the names that this torch lacks.
COSTS: dict[str, str] = {}
MISSING: list[str] = []

_ABSENT = object()
_ROOTS = {
    "torch": torch,
    "Module": nn.Module(),
    "Tensor": Tensor,
    "OpOverload": torch.ops.aten.add.Tensor,
}
_SLOWER = "calls take a little longer"
_THROUGH_DISPATCHER = "every call goes through the dispatcher"


def _has(path: str, cost: str) -> bool:
    root, *names = path.split(".")
    found = _ROOTS[root]
    for name in names:
        found = getattr(found, name, _ABSENT)
    COSTS[path] = cost
    if found is _ABSENT and path not in MISSING:
        MISSING.append(path)
    return found is not _ABSENT


def _has_all(paths: Iterable[str], cost: str) -> bool:
    return min([_has(path, cost) for path in paths])  # A list, so that each is recorded.


def _require(feature: str, *paths: str) -> None:
    if lacking := [path for path in paths if path in MISSING]:
        raise NotImplementedError(
            f"{feature} needs {lacking[0]}, which torch {torch.__version__} lacks. "
            "Upgrade mylib, or use an older torch."
        )


# Routing a call. torch has no public way to ask what is watching it.

has_storage: Callable[[Tensor], bool]
if _has("torch._C._has_storage", _SLOWER):
    has_storage = torch._C._has_storage
else:

    def has_storage(tensor: Tensor, /) -> bool:
        try:
            return tensor.untyped_storage() is not None
        except RuntimeError:
            return False


maybe_in_dispatch_mode: Callable[[], Any] = (
    torch._C._len_torch_dispatch_stack
    if _has("torch._C._len_torch_dispatch_stack", _THROUGH_DISPATCHER)
    else lambda: True
)
# Under torch.func.
maybe_transformed: Callable[[], bool] = (
    torch._C._are_functorch_transforms_active
    if _has("torch._C._are_functorch_transforms_active", _THROUGH_DISPATCHER)
    else lambda: True
)
# The dispatch key that comes before every torch.func transform, if torch still has it.
BEFORE_TRANSFORMS = (
    "FuncTorchDynamicLayerFrontMode"
    if _has(
        "torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode",
        "torch.func takes mylib's functions, but no saved graph that holds its operators",
    )
    else None
)

any_requires_grad: Callable[..., bool] = (
    torch._C._any_requires_grad
    if _has("torch._C._any_requires_grad", _SLOWER)
    else lambda *values: any(isinstance(v, Tensor) and v.requires_grad for v in values)
)

if _has("torch.autograd.forward_ad._current_level", _SLOWER):

    def in_forward_mode(values: tuple[Any, ...]) -> bool:
        return forward_ad._current_level >= 0
else:

    def in_forward_mode(values: tuple[Any, ...]) -> bool:
        tensors = (value for value in values if isinstance(value, Tensor))
        return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
any_autocast: Callable[[], bool] = (
    torch._C._is_any_autocast_enabled
    if _has("torch._C._is_any_autocast_enabled", _SLOWER)
    else lambda: any(torch.is_autocast_enabled(device) for device in AUTOCAST_DEVICES)
)

without_autocast: Callable[[], contextlib.AbstractContextManager[Any]]
if _has("torch._C._DisableAutocast", _SLOWER):
    without_autocast = torch._C._DisableAutocast
else:

    @contextlib.contextmanager
    def without_autocast() -> Iterator[None]:
        enabled = [device for device in AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
        with contextlib.ExitStack() as stack:
            for device in enabled:
                stack.enter_context(torch.autocast(device, enabled=False))
            yield


_HAS_BARE_APPLY = _has("torch._C._FunctionBase.apply", _SLOWER)


def bare_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply` without the handling of torch.func, which costs as much as a kernel."""
    return super(torch.autograd.Function, function).apply if _HAS_BARE_APPLY else function.apply  # type: ignore[misc]


# torch 2.10's public function is also true under torch.compile.
is_exporting: Callable[[], bool] = (
    (lambda: torch.compiler._is_exporting_flag)
    if _has("torch.compiler._is_exporting_flag", "on torch 2.10, compiled models fuse less")
    else torch.compiler.is_exporting
)


_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def may_break_graph() -> bool:
    """Whether the torch.compile that is tracing this call may run part of its function eagerly.

    These names are looked up late, since importing them takes a second. Without them it says no.
    """
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator
        from torch._dynamo.utils import _get_error_on_graph_break

        tracer = InstructionTranslator.current_tx()
        forbidden = tracer.one_graph or _get_error_on_graph_break()
        return tracer.output.is_root_tracer() and not forbidden
    except (ImportError, AttributeError):
        return False


# Autograd's bookkeeping.

_HAS_VERSIONS = _has("Tensor._version", "more is kept for backward under saved-tensor hooks")


def version(tensor: Tensor) -> int | None:
    """How often `tensor` has been changed in place, or None if that cannot be known."""
    if not _HAS_VERSIONS:
        return None
    return 0 if tensor.is_inference() else tensor._version


_NO_REPLAY = "modules that observe their inputs refuse activation checkpointing"
_HAS_HOOKS = _has("torch._C._autograd._top_saved_tensors_default_hooks", _NO_REPLAY)
_REPLAY = (
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._current_autograd_node",
    "torch._C._current_graph_task_id",
    "torch._C._is_fwd_grad_enabled",
    "torch._C._autograd._get_sequence_nr",
    "torch._C._FunctionBase._sequence_nr",
)
_HAS_CLOCK = _has_all(_REPLAY, _NO_REPLAY)


def maybe_under_saved_tensor_hooks() -> bool:
    return not _HAS_HOOKS or unpack_hook() is not None


def unpack_hook() -> Any:
    """The innermost saved-tensor hook. A non-reentrant checkpoint makes one for each segment."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]
    return hooks and hooks[1]


def recomputable_at() -> int | None:
    """The number of autograd's next node, if a checkpoint may run the present code again."""
    if not _HAS_CLOCK:
        return None
    if in_function() or unpack_hook() is not None:  # Reentrant checkpoints run in a Function.
        return torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return None


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() if _HAS_CLOCK else 0  # type: ignore[attr-defined]


def present_node_number() -> int | None:
    """That of the node whose backward is running, if one is and that can be known."""
    node = torch._C._current_autograd_node() if _HAS_CLOCK else None  # type: ignore[attr-defined]
    return None if node is None else node._sequence_nr()


def backward_position() -> tuple[int, int] | None:
    """The numbers of the running backward pass and of its present node, or None outside one."""
    if not _HAS_CLOCK:
        from torch.utils.module_tracker import ModuleTracker

        if torch.is_grad_enabled() and ModuleTracker().is_bw:
            _require("Observing under activation checkpointing", *_REPLAY)
        return None
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return None if node is None else (torch._C._current_graph_task_id(), node._sequence_nr())


maybe_in_ddp_forward: Callable[[], Any] = (
    nn.parallel.DistributedDataParallel._get_active_ddp_module
    if _has(
        "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module",
        "in a process group, no module may size its parameters on its first batch",
    )
    else lambda: torch.distributed.is_available() and torch.distributed.is_initialized()
)


# What a module holds. The tables are several times quicker than attributes, and show every place
# of a shared or missing member. Changing shapes through them needs `require_graph_surgery`.

_NO_SURGERY = "calls take a little longer, and no call may change a model's shapes"
_TABLES = ("Module._modules", "Module._parameters", "Module._buffers")
_HAS_TABLES = _has_all(_TABLES, _NO_SURGERY)
_has("OpOverload._schema", "no call may change a model's shapes")


def children_of(module: nn.Module) -> dict[str, Any]:
    if _HAS_TABLES:
        return module._modules
    named = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in named if name and "." not in name}


def parameters_of(module: nn.Module) -> dict[str, Any]:
    if _HAS_TABLES:
        return module._parameters
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def buffers_of(module: nn.Module) -> dict[str, Any]:
    if _HAS_TABLES:
        return module._buffers
    return dict(module.named_buffers(recurse=False, remove_duplicate=False))


def put_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or a buffer, without running the module's `__setattr__`."""
    if _HAS_TABLES:
        (parameters_of if name in module._parameters else buffers_of)(module)[name] = tensor
    else:
        setattr(module, name, tensor)


def own_children(module: nn.Module) -> None:
    """Gives a shallow copy a table of children that the original does not share."""
    if _HAS_TABLES:
        module._modules = dict(module._modules)


def require_graph_surgery() -> None:
    _require(
        "Changing a model's shapes",
        *_TABLES,
        *(f"Module.{n}" for n in _HOOKS),
        "OpOverload._schema",
    )


def schema_of(operator: Any) -> Any:
    return operator._schema


_ALWAYS_HOOKED = "every module counts as hooked, and so is never fused with another"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SEES_OWN_HOOKS = _has_all((f"Module.{name}" for name in _HOOKS), _ALWAYS_HOOKED)
_SEES_GLOBAL_HOOKS = _has_all(
    (f"torch.nn.modules.module._global{n}" for n in _HOOKS), _ALWAYS_HOOKED
)
_everywhere = nn.modules.module


def maybe_hooked(*modules: Any) -> bool:
    """Whether calling any of `modules` may do more than its class's `forward`."""
    if not _SEES_OWN_HOOKS:
        return True
    # Through their dicts, since a module's attributes are slow and this runs at every step.
    for module in modules:
        attributes = module.__dict__
        if (
            attributes["_forward_hooks"]
            or attributes["_forward_pre_hooks"]
            or "forward" in attributes
        ):
            return True
        if attributes["_backward_hooks"] or attributes["_backward_pre_hooks"]:
            return True
    return False


def maybe_hooked_globally() -> bool:
    return not _SEES_GLOBAL_HOOKS or bool(
        _everywhere._global_forward_hooks
        or _everywhere._global_forward_pre_hooks
        or _everywhere._global_backward_hooks
        or _everywhere._global_backward_pre_hooks
    )


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The live dicts of a module's hooks. They are empty unless it has some."""
    return [module.__dict__[name] for name in _HOOKS] if _SEES_OWN_HOOKS else []


def forward_hooks_of(module: nn.Module) -> dict[int, Any] | None:
    return module._forward_hooks if _SEES_OWN_HOOKS else None


def forward_pre_hooks_of(module: nn.Module, feature: str) -> dict[int, Any]:
    _require(feature, "Module._forward_pre_hooks")
    return module._forward_pre_hooks


_HOOK_OPTIONS = ("pre_hooks_with_kwargs", "hooks_with_kwargs", "hooks_always_called")
_has_all((f"Module._forward_{n}" for n in _HOOK_OPTIONS), "a hooked layer cannot be replaced")


class ForwardHook(NamedTuple):
    function: Callable[..., Any]
    options: dict[str, bool]  # Only one that runs after `forward` has `always_call`.

    def register_on(self, module: Any) -> None:
        is_after = "always_call" in self.options
        register = module.register_forward_hook if is_after else module.register_forward_pre_hook
        register(self.function, **self.options)


def all_forward_hooks(module: nn.Module) -> list[ForwardHook]:
    """Those that run before `forward`, and then those that run after it."""
    tables = [getattr(module, f"_forward_{name}", {}) for name in ("pre_hooks", "hooks")]
    if any(tables):
        _require("Replacing a hooked layer", *(f"Module._forward_{n}" for n in _HOOK_OPTIONS))
    before, after, always = (getattr(module, f"_forward_{name}", ()) for name in _HOOK_OPTIONS)
    return [ForwardHook(f, {"with_kwargs": key in before}) for key, f in tables[0].items()] + [
        ForwardHook(f, {"with_kwargs": key in after, "always_call": key in always})
        for key, f in tables[1].items()
    ]


_has(
    "Module._load_state_dict_pre_hooks",
    "a converted layer that was weight-normed cannot be pickled",
)


def drop_loading_hooks(module: nn.Module, defined_in: str) -> None:
    hooks = getattr(module, "_load_state_dict_pre_hooks", {})
    for key in [key for key, hook in hooks.items() if hook.__module__ == defined_in]:
        del hooks[key]


_LEGACY_PROFILER = (
    "torch.autograd._enable_profiler_legacy",
    "torch.autograd._disable_profiler_legacy",
)
_HAS_PROFILER = _has_all(_LEGACY_PROFILER, "memory_report shows no peak on the CPU")


def cpu_allocations(work: Callable[[], object]) -> list[int] | None:
    """The bytes of each allocation and release in turn. Kineto would log, and may hang at exit."""
    if not _HAS_PROFILER:
        return None
    from torch.autograd import profiler_legacy

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        config = profiler_legacy.profile(profile_memory=True).config()
    autograd: Any = torch.autograd
    autograd._enable_profiler_legacy(config)
    try:
        work()
    finally:
        threads = autograd._disable_profiler_legacy()
    events: Any = [each for thread in threads for each in thread if each.kind() == "memory_alloc"]
    return [each.cpu_memory_usage() for each in sorted(events, key=lambda each: each.start_us())]


_COUNTING = (
    "torch._C._storage_Use_Count",
    "torch._C._autograd._get_current_graph_task_keep_graph",
    "torch.UntypedStorage._cdata",
)
_CAN_COUNT = _has_all(_COUNTING, "cross-entropy's gradient takes memory of its own")


def is_spare(saved: Tensor) -> bool:
    """In backward: whether no other tensor has this memory, and no later pass will read it."""
    if not _CAN_COUNT or torch._C._autograd._get_current_graph_task_keep_graph():
        return False
    alone = saved.new_empty(1)
    theirs, least = (
        torch._C._storage_Use_Count(t.untyped_storage()._cdata) for t in (saved, alone)
    )
    return theirs == least and saved.untyped_storage().resizable()


_HAS_LOADING = _has("Module._load_from_state_dict", "modules that are pickled hold one more hook")
_has("Module._apply", "half() reaches buffers that must keep their dtype")
_has("Module._get_name", "modules print under their class's name")


def _adapt(module: "Extensible", state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    module._adapt_checkpoint(state_dict, prefix)


class Extensible(nn.Module):
    """A module with a say in loading, casting and printing.

    Unlike hooks, methods also reach modules that an earlier release pickled.
    """

    _printed_name: str | None = None

    def __init__(self) -> None:
        super().__init__()
        if not _HAS_LOADING:
            self.register_load_state_dict_pre_hook(_adapt)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Check or rewrite the entries under `prefix`, before any of them is loaded."""

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        """What `tensor` becomes where `half()`, `to()` and the like would make it `result`."""
        return result

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        self._adapt_checkpoint(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(lambda tensor: self._cast(tensor, fn(tensor)), recurse)

    def _get_name(self) -> str:
        return self._printed_name or type(self).__name__


# For lazy tensors, and for modes that watch a model's calls.

_SHARED = (
    "torch._C.DisableTorchFunction",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._len_torch_function_stack",
    "torch._C._get_function_stack_at",
)
_LAZY = (
    *_SHARED,
    "Tensor._version",
    "Tensor._make_wrapper_subclass",
    "torch._C._disabled_torch_function_impl",
)
_MODES = (
    *_SHARED,
    "Tensor._version",
    "torch._C._are_functorch_transforms_active",
    "torch._C._autograd._saved_tensors_hooks_is_enabled",
    "torch._C._push_on_torch_dispatch_stack",
    "torch._C._pop_torch_dispatch_stack",
    "torch._C._push_on_torch_function_stack",
    "torch._C._pop_torch_function_stack",
)


def _has_also(paths: Iterable[str], cost: str) -> bool:
    """As `_has_all`, for names whose absence may have other costs too."""
    return min([_has(p, f"{COSTS[p]}; {cost}" if p in COSTS else cost) for p in paths])


HAS_LAZY_TENSORS = _has_also(_LAZY, "modules are not fused with the calls after them")
HAS_MODE_STACKS = _has_also(_MODES, "saved tensors cannot be recomputed")
without_torch_functions: Callable[[], contextlib.AbstractContextManager[Any]] = (
    contextlib.nullcontext if _SHARED[0] in MISSING else torch._C.DisableTorchFunction
)
_has("Module._replicate_for_data_parallel", "nn.DataParallel fails on a wrapped method")
REPLICATE = "_replicate_for_data_parallel"


# As `version`, for a tensor that was not made in inference mode.
changes: Callable[[Tensor], int] = operator.attrgetter("_version")


def require_mode_stacks(feature: str) -> None:
    _require(feature, *_MODES)


def saved_tensor_hooks() -> Any:
    """The innermost pack and unpack hooks, None for none, and False where hooks are forbidden."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    return autograd._top_saved_tensors_default_hooks(False)


def function_modes() -> list[Any]:
    """This thread's function modes, from the last to see a call to the first."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(place) for place in range(count)]


def _set_function_modes(modes: Iterable[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def below_other_modes(mode: Any) -> Iterator[None]:
    """Enters a function mode so that it sees calls last, after others have changed them."""
    try:
        _set_function_modes([mode, *function_modes()])
        yield
    finally:
        _set_function_modes([each for each in function_modes() if each is not mode])


def dispatched_to(mode: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls `function` while `mode.__torch_dispatch__` sees each operator that it runs.

    torch's own base class for modes sets global flags, which threads would leave wrong.
    """
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def in_function() -> bool:
    """Whether this is inside an autograd.Function's forward, where forward-mode AD is off."""
    return _HAS_CLOCK and not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl if HAS_LAZY_TENSORS else None


def hollow(kind: type[Tensor], like: Tensor, shape: Any = None) -> Any:
    """A tensor of the subclass `kind` with no memory, laid out as `like` or else with `shape`."""
    layout = (like.shape, like.stride()) if shape is None else (shape,)
    return Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=like.device)  # type: ignore[attr-defined, arg-type, misc]


def output_is_hooked(module: nn.Module) -> bool:
    """Whether one of the module's own hooks may see its output, or its gradient."""
    attributes = module.__dict__
    return not _SEES_OWN_HOOKS or bool(
        attributes["_forward_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
    )


def is_last_pre_hook(module: nn.Module, hook: Any) -> bool:
    return _SEES_OWN_HOOKS and next(reversed(module._forward_pre_hooks.values()), None) is hook


# For changing a model's shapes.

_HAS_RNN_CACHE = _has("torch.nn.RNNBase._init_flat_weights", "a masked RNN cannot be deep-copied")


def refresh_rnn_cache(module: nn.RNNBase) -> None:
    """Point the list of weights that the layer caches at its current tensors."""
    if _HAS_RNN_CACHE:
        module._init_flat_weights()


def detach_rnn_cache(module: nn.RNNBase) -> None:
    if cached := getattr(module, "_flat_weights", None):
        module._flat_weights = [weight if weight is None else weight.detach() for weight in cached]


_HAS_COMPILED_CALL = _has(
    "Module._compiled_call_impl", "trial runs of a compiled module take longer"
)


def undo_compile(module: nn.Module) -> None:
    """Undoes `Module.compile`."""
    if _HAS_COMPILED_CALL:
        module._compiled_call_impl = None


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in children_of(module) or type(module).__name__ == "OptimizedModule"


_HAS_BUFFER_HOOKS = _has(
    "torch.nn.modules.module._global_buffer_registration_hooks", "nothing after torch 2.10"
)


@contextlib.contextmanager
def without_leftover_hooks() -> Iterator[None]:
    """A failing export in torch 2.10 leaves a global hook, which breaks later compiled code."""
    hooks = _everywhere._global_buffer_registration_hooks if _HAS_BUFFER_HOOKS else {}
    before = set(hooks)
    try:
        yield
    finally:
        for key in set(hooks) - before:
            if hooks[key].__module__.startswith("torch."):
                del hooks[key]


# What `pack_padded_sequence` and `pad_packed_sequence` call.
_NO_PACKING = "models that pack sequences cannot be analysed"
PACK = torch._pack_padded_sequence if _has("torch._pack_padded_sequence", _NO_PACKING) else None
UNPACK = torch._pad_packed_sequence if _has("torch._pad_packed_sequence", _NO_PACKING) else None

_HAS_TREES = _has(
    "torch.utils._pytree.tree_map_only", "example inputs must be tensors, tuples, lists or dicts"
)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `change` applied to each tensor in it, in any container that torch knows."""
    if _HAS_TREES:
        return torch.utils._pytree.tree_map_only(Tensor, change, value)  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        changed: Any = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(change, item)
        return changed
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value
