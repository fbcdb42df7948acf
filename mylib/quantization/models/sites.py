"""Puts a quantizer on a tensor inside a model, with hooks, so all its readers get the result.

Most such tensors pass into or out of some module. The others are results of plain functions in a
module's own code, and a function mode catches those while that code runs.
"""

import threading
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core import onnx
from ..._core.tracing import is_exporting_to_onnx
from ..modules import FakeQuantize
from .flow import Flow, Op, Value, name_of


class Site:
    """With `repeats`, the tensor is on this grid already, and only an export says so again."""

    def __init__(self, quantizer: nn.Module, repeats: bool = False) -> None:
        self.quantizer, self.repeats = quantizer, repeats

    def apply(self, x: Tensor) -> Tensor:
        return x if self.repeats and isinstance(self.quantizer, FakeQuantize) else self.quantizer(x)

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.apply(args[0]), *args[1:]) if args else args

    def after(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.apply(output)


class SiteAfterFloat(Site):
    """ONNX Runtime turns what it finds right between two grids to integers. This prevents that."""

    def apply(self, x: Tensor) -> Tensor:
        if is_exporting_to_onnx():  # A sum of one term hides this grid from it.
            x = onnx.node("Sum", [x], Tensor.clone, [(x.dtype, x.shape)])
        return super().apply(x)


class _Catching(TorchFunctionMode):
    def __init__(self, code: "OwnCode") -> None:
        self.code, self.counts, self.paused = code, dict.fromkeys(code.counts, 0), 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        if name not in self.counts or not isinstance(result, Tensor):
            return result
        self.counts[name] += 1
        site = self.code.sites.get((name, self.counts[name]))
        return result if site is None else site.apply(result)


class _Running(threading.local):
    def __init__(self) -> None:
        self.modes: list[_Catching] = []


_running = _Running()


class OwnCode:
    """The sites in one module's own code, such as its second `add`. Its methods are hooks."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.sites: dict[tuple[str, int], Site] = {}
        self.counts: dict[str, int] = {}

    def enter(self, module: nn.Module, args: Any) -> None:
        _running.modes.append(_Catching(self))
        _running.modes[-1].__enter__()

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not (_running.modes and _running.modes[-1].code is self):
            return  # An earlier hook has raised.
        mode = _running.modes.pop()
        mode.__exit__(None, None, None)
        if mode.counts != self.counts and output is not None:
            raise RuntimeError(
                f"{self.path} ran {mode.counts}, and {self.counts} on the example inputs, so its "
                "quantizers may be misplaced. Prepare the model with inputs that take this path."
            )

    def pause(self, module: nn.Module, args: Any) -> None:
        if _running.modes and (mode := _running.modes[-1]).code is self:
            mode.paused += 1
            if mode.paused == 1:
                mode.__exit__(None, None, None)

    def resume(self, module: nn.Module, args: Any, output: Any) -> None:
        if _running.modes and (mode := _running.modes[-1]).code is self and mode.paused:
            mode.paused -= 1
            if mode.paused == 0:
                mode.__enter__()


class Placer:
    """Finds sites in a recorded run. `training` is another, in training mode, if there is one."""

    def __init__(self, model: nn.Module, flow: Flow, training: Flow | None) -> None:
        self._flow, self._training = flow, training
        self._paths = {m: repr(path) if path else "the model" for path, m in model.named_modules()}
        calls = [(module, call) for module in flow.calls if (call := flow.once(module))]
        self._calls = sorted(calls, key=lambda each: each[1].end - each[1].first)
        self._own: dict[nn.Module, OwnCode] = {}

    def _boundary(self, value: Value) -> tuple[nn.Module, bool] | None:
        """A module that all of the value's readers follow, or else are in."""
        made = -1 if value.producer is None else value.producer.number
        read = [op.number for op in value.users]
        for module, call in self._calls:
            if call.output is value and call.first <= made and all(n >= call.end for n in read):
                return module, True
        for module, call in self._calls:
            if call.input is value and all(call.first <= n < call.end for n in read):
                return module, False
        return None

    def _owner(self, op: Op) -> nn.Module | None:
        return next((m for m in reversed(op.modules) if self._flow.once(m)), None)

    def _own_ops(self, flow: Flow, owner: nn.Module, name: str) -> list[Op]:
        """Those that a mode sees which pauses in every module but those that are called again."""
        return [
            op
            for op in flow.ops
            if op.name == name
            and op.output
            and owner in op.modules
            and all(
                len(self._flow.calls.get(m, ())) > 1
                for m in op.modules[op.modules.index(owner) + 1 :]
            )
        ]

    def _can_catch(self, op: Op | None) -> bool:
        if op is None or op.output is None or (owner := self._owner(op)) is None:
            return False
        flows = [flow for flow in (self._flow, self._training) if flow]
        counts = {len(self._own_ops(flow, owner, op.name)) for flow in flows}
        # These are no-ops for some inputs, and a recorded run leaves no-ops out.
        return len(counts) == 1 and op.name not in ("to", "contiguous", "float", "type", "flatten")

    def reaches(self, value: Value) -> bool:
        return self._boundary(value) is not None or self._can_catch(value.producer)

    def place(self, value: Value, site: Site) -> None:
        if boundary := self._boundary(value):
            module, after = boundary
            if after:
                module.register_forward_hook(site.after)
            else:
                module.register_forward_pre_hook(site.before)
            return
        op: Any = value.producer
        owner: Any = self._owner(op)
        code = self._own.setdefault(owner, OwnCode(self._paths[owner]))
        alike = self._own_ops(self._flow, owner, op.name)
        code.sites[op.name, alike.index(op) + 1], code.counts[op.name] = site, len(alike)

    def finish(self) -> None:
        """Adds the modes' hooks, around which all other hooks then lie."""
        for owner, code in self._own.items():
            owner.register_forward_pre_hook(code.enter)
            owner.register_forward_hook(code.leave, prepend=True, always_call=True)
        for owner, code in self._own.items():
            for child in self._nearest(owner):
                child.register_forward_pre_hook(code.pause, prepend=True)
                child.register_forward_hook(code.resume, always_call=True)

    def _nearest(self, module: nn.Module) -> list[nn.Module]:
        """The modules below `module` that its code may call, and that were called at most once."""
        found = []
        for child in module.children():
            count = len(self._flow.calls.get(child, ()))
            found += [child] * (count <= 1 and child in self._paths)
            found += self._nearest(child) if count != 1 else []
        return list(dict.fromkeys(found))
