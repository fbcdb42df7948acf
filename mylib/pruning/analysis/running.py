"""Running and exporting a model on its example inputs, without leaving a trace on it."""

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from ..._core import compat, layers
from ..._model.inputs import Arguments, tensors_in
from ..._model.runs import sandbox
from ..._model.state import stored_tensors
from ...quantization import FakeQuantize
from ..cuts import Round, cut_model
from .quantizers import expose_quantizers
from .sequences import SequencePlaceholders
from .tags import SizeNotes, tag

Inputs = Arguments

_ARITHMETIC = re.compile(r"_*[ri]?(add|sub|mul|div|truediv|floordiv|pow)_*")
_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout(\dd)?_?")

_INTERNAL = re.compile(r"[/\\](torch(?![/\\]nn[/\\]modules)|mylib)[/\\]|^<|contextlib\.py")


class Run(NamedTuple):
    """What an eager forward pass did and returned."""

    # Each call that gave a tensor, with its constants. It does not depend on the widths.
    calls: list[tuple[Any, ...]]
    outputs: list[Tensor]
    parameters: dict[str, int]  # Those that it read, with the number of calls until the first time.


class Graph(NamedTuple):
    module: torch.fx.GraphModule
    # The parameter or buffer behind each placeholder that has one.
    stored: dict[str, str]
    # Those that the model also reaches another way, such as a plain list, which masks would miss.
    aliased: list[str]
    # The integer attributes that the model's code counted with.
    used: set[str]
    # The positions of the outputs that hold an encoder's result for the next step of generation.
    encoded: list[int]
    # Why the rest of the model did not export. The graph then returns all that the rest may read.
    stop: str | None


class _Recorder(TorchFunctionMode):
    """Lists the calls of a forward pass, and skips dropout so that passes can be compared."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self.made_by: dict[int, int] = {}
        self.read: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = args[0] if _DROPOUT.fullmatch(name) and args else func(*args, **kwargs)
        if torch.compiler.is_compiling():  # As inside torch.cond.
            return result
        results = result if isinstance(result, tuple | list) else [result]
        if tensors := [each for each in results if isinstance(each, Tensor)]:
            # Other integers may be sizes, which are meant to change.
            kinds = (int, float) if _ARITHMETIC.fullmatch(name) or name == "tensor" else float
            constants = [repr(a) for a in (*args, *kwargs.values()) if isinstance(a, kinds)]
            for each in (a for a in (*args, *kwargs.values()) if type(a) is nn.Parameter):
                self.read.setdefault(id(each), len(self.calls) + 1)
            self.made_by.update({id(tensor): len(self.calls) for tensor in tensors})
            self.calls.append((name, len(tensors), *constants))
        return result


@contextlib.contextmanager
def trial(model: nn.Module, training: bool, cuts: Round | None) -> Iterator[None]:
    """Cut a sandboxed model and put it in a mode, with the same random numbers every time."""
    with sandbox(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if cuts is not None:
            cut_model(model, cuts)
        model.train(training)
        for module in model.modules():
            compat.undo_compile(module)
            # These couple the same channels in eval mode, where they keep no statistics.
            if isinstance(module, (*layers.BATCH_NORMS, FakeQuantize)):
                module.eval()
        yield


def _copied(inputs: Inputs) -> Inputs:
    return compat.map_tensors(lambda tensor: tensor.detach().clone(), inputs)


def _as_double(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def run(
    model: nn.Module,
    inputs: Inputs,
    training: bool = False,
    cuts: Round | None = None,
    double: bool = False,
) -> Run:
    with trial(model, training, cuts), torch.no_grad():
        if double:
            model.double()
            inputs = compat.map_tensors(_as_double, inputs)
        args, kwargs = _copied(inputs)
        with _Recorder() as recorder:
            outputs = list(tensors_in(model(*args, **kwargs)))
        ids = {name: id(each.tensor) for name, each in stored_tensors(model).items()}
        read = {name: recorder.read[key] for name, key in ids.items() if key in recorder.read}
    returned = ("return", *(recorder.made_by.get(id(output)) for output in outputs))
    return Run([*recorder.calls, returned], outputs, read)


def _in_variables(error: Exception) -> list[Tensor]:
    """The tensors that the model's code held when it raised this."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [dict(f.f_locals) for f in frames if not _INTERNAL.search(f.f_code.co_filename)]
    return list({id(tensor): tensor for tensor in tensors_in(own)}.values())


def why_not_exported(error: Exception) -> str:
    cause = "torch.export fails on the model"
    if "DataDependent" in type(error).__name__:
        cause = "the model has data-dependent control flow, which torch.export cannot follow"
    return f"{cause}. {describe(error)}"


class _TensorsOnly(nn.Module):
    """Shows export a model that takes and returns only tensors, whatever the real one uses."""

    def __init__(
        self, model: nn.Module, inputs: Inputs, encoded: list[int], stops: list[str]
    ) -> None:
        super().__init__()
        self.model = model

        def rebuild(tensors: Iterator[Tensor]) -> Inputs:
            return compat.map_tensors(lambda _: next(tensors), inputs)

        self.rebuild, self.note_encoded, self.note_stop = rebuild, encoded.append, stops.append

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self.rebuild(iter(tensors))
        stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
        depth = len(stack)
        try:
            with SequencePlaceholders(), SizeNotes():
                outputs = list(tensors_in(result := self.model(*args, **kwargs)))
        except Exception as error:
            while len(stack) > depth:  # The tracer still counts itself inside those modules.
                stack.popitem()
            self.note_stop(why_not_exported(error))
            return _in_variables(error)
        for position, output in enumerate(outputs):
            if position and output is getattr(result, "encoder_last_hidden_state", None):
                self.note_encoded(position)
        return outputs


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A failing export prints its whole graph. The exception says enough."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def export(
    model: nn.Module, inputs: Inputs, training: bool = False, cuts: Round | None = None
) -> Graph:
    tensors: list[Tensor] = []
    compat.map_tensors(tensors.append, _copied(inputs))
    with trial(model, training, cuts), torch.enable_grad():
        used = tag(model) if cuts is None else set()
        expose_quantizers(model)
        encoded: list[int] = []
        stops: list[str] = []
        wrapper = _TensorsOnly(model, inputs, encoded, stops)
        names = {id(stored.tensor): name for name, stored in stored_tensors(model).items()}
        aliases = {
            alias: names[id(tensor)]
            for named in (wrapper.named_parameters, wrapper.named_buffers)
            for alias, tensor in named(remove_duplicate=False)
        }
        # This imports the compiler, whose log handlers must get the real stderr.
        torch.compiler.disable(quiet)
        with quiet(), compat.without_leftover_hooks():
            program = torch.export.export(wrapper, tuple(tensors), strict=False)
    specs = program.graph_signature.input_specs
    stored = {spec.arg.name: aliases[spec.target] for spec in specs if spec.target in aliases}
    constants = {_memory(each) for each in program.constants.values() if isinstance(each, Tensor)}
    aliased = [name for name, each in model.named_parameters() if _memory(each) in constants - {0}]
    return Graph(program.graph_module, stored, aliased, used, encoded, next(iter(stops), None))


def _memory(tensor: Tensor) -> int:
    is_plain = type(tensor.data) is Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def describe(error: BaseException) -> str:
    """One line about an error from the model, with the last line of the user's code it passed."""
    message = (str(error).strip().splitlines() or [""])[0][:200]
    foreign = re.compile(r"[/\\](torch|mylib)[/\\]|^<|contextlib\.py")
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if frame.line and not foreign.search(frame.filename)]
    return f"{type(error).__name__}: {message}" + (f" (at `{lines[-1]}`)" if lines else "")
