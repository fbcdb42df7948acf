"""Puts a quantizer on a tensor inside a model, with hooks, so all its readers get the result.

Most such tensors pass into or out of some module. The others are results of plain functions in a
module's own code. The method that holds that code is wrapped, and a function mode catches them for
as long as it runs.
"""

import threading
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..._core import compat
from ..._core.tracing import is_exporting_graph
from ..._model.flow import Flow, Method, Op, Value, name_of
from ..._model.methods import WrappedMethod
from ..fake_quant.modules import FakeQuantize
from ..integer import exporting
from ..integer.layers import Quantize


class Site:
    """With `repeats`, the tensor is rounded so already, and only an export says so again."""

    def __init__(self, quantizer: nn.Module, repeats: bool = False) -> None:
        self.quantizer, self.repeats = quantizer, repeats

    def is_idle(self) -> bool:
        """Whether it is off for good. Calibration still watches a prepared one that is off."""
        return type(self.quantizer) is Quantize and not self.quantizer.is_on()

    def apply(self, x: Tensor) -> Tensor:
        if self.is_idle() or (self.repeats and isinstance(self.quantizer, FakeQuantize)):
            return x
        return self.quantizer(x)

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.apply(args[0]), *args[1:]) if args else args

    def after(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.apply(output)


class SiteAfterFloat(Site):
    """ONNX Runtime turns what lies right between two quantizers to integers. This prevents that."""

    def apply(self, x: Tensor) -> Tensor:
        return super().apply(exporting.barrier(x) if is_exporting_graph() else x)


class NormKeeper:
    """A convolution's hook. SyncBatchNorm conversion replaces its norm, and drops its hooks."""

    def __init__(self, parent: nn.Module, name: str, site: Site | None) -> None:
        self.parent, self.name, self.site = parent, name, site

    def __call__(self, layer: Any, args: Any = ()) -> None:
        norm: Any = compat.children_of(self.parent).get(self.name)
        if norm is not layer.related.get("norm", norm) and hasattr(norm, "running_var"):
            layer.related["norm"] = norm
            if self.site and not compat.maybe_hooked(norm):
                norm.register_forward_hook(self.site.after)


def _checkpoint() -> Any:
    """Differs inside an activation checkpoint."""
    if is_compiling() or not compat.HAS_MODE_STACKS:
        return False, None
    return compat.in_function(), compat.unpack_hook()


class _Catching(TorchFunctionMode):
    """Counts one run of a method. It is on torch's stack only while nothing pauses it."""

    def __init__(self, code: "OwnCode") -> None:
        self.code, self.counts, self.checkpoint = code, dict.fromkeys(code.counts, 0), _checkpoint()
        self.paused = 1

    def pause(self) -> None:
        self.paused += 1
        if self.paused == 1:
            self.__exit__(None, None, None)

    def resume(self) -> None:
        self.paused -= 1
        if self.paused == 0:
            self.__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        if name not in self.counts or not isinstance(result, Tensor):
            return result
        self.counts[name] += 1
        site = self.code.sites.get((name, self.counts[name]))
        # Backward would run a checkpointed closure again without this mode.
        return result if site is None or _checkpoint() != self.checkpoint else site.apply(result)


class _Running(threading.local):
    def __init__(self) -> None:
        self.modes: list[_Catching] = []


_running = _Running()


class OwnCode:
    """The sites in one method's own code, such as its second `add`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.sites: dict[tuple[str, int], Site] = {}
        self.counts: dict[str, int] = {}

    def is_idle(self) -> bool:
        return all(site.is_idle() for site in self.sites.values())

    def start(self) -> None:
        if _running.modes:
            _running.modes[-1].pause()
        _running.modes.append(_Catching(self))
        _running.modes[-1].resume()

    def stop(self, has_finished: bool) -> None:
        mode = _running.modes.pop()
        mode.pause()
        if _running.modes:
            _running.modes[-1].resume()
        # A path with none of those calls has no misplaced one.
        if has_finished and any(n not in (0, self.counts[name]) for name, n in mode.counts.items()):
            raise RuntimeError(
                f"{self.path} ran {mode.counts}, and {self.counts} on the example inputs, so its "
                "quantizers may be misplaced. Prepare the model with inputs that take this path."
            )

    def pause(self, module: nn.Module, args: Any) -> None:
        if _running.modes and _running.modes[-1].code is self:
            _running.modes[-1].pause()

    def resume(self, module: nn.Module, args: Any, output: Any) -> None:
        if _running.modes and (mode := _running.modes[-1]).code is self and mode.paused:
            mode.resume()

    def enter(self, module: nn.Module, args: Any) -> None:
        """A hook in pickles of mylib 0.2, with `leave`. They serve only until the scope does."""
        if not isinstance(vars(module).get("forward"), Scope):
            Scope(module, "forward", self).install()
            self.start()

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if _running.modes and _running.modes[-1].code is self:
            self.stop(output is not None)


class Scope(WrappedMethod):
    """A method with sites, however it is called: by its module, directly or by a checkpoint."""

    def __init__(self, model: nn.Module, name: str, code: OwnCode | None = None) -> None:
        super().__init__(model, name)
        self.code = code
        self.before: Site | None = None
        self.after: Site | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.before:
            args = self.before.before(self.model, args)
        if self.code is None or (self.code.is_idle() and not _running.modes):
            result = self.run(*args, **kwargs)
        else:
            self.code.start()
            try:
                result = self.run(*args, **kwargs)
            except BaseException:
                self.code.stop(False)
                raise
            self.code.stop(True)
        return self.after.after(self.model, args, result) if self.after else result


class Placer:
    """Finds sites in a recorded run. `training` is another, in training mode, if there is one."""

    def __init__(
        self, model: nn.Module, flow: Flow, training: Flow | None, layers: Collection[nn.Module]
    ) -> None:
        self._model, self._flow, self._training, self._layers = model, flow, training, layers
        self._paths = {m: repr(path) if path else "the model" for path, m in model.named_modules()}
        calls = [(module, call) for module in flow.calls if (call := flow.once(module))]
        self._calls = sorted(calls, key=lambda each: each[1].end - each[1].first)
        self._scopes: dict[Method, Scope] = {}
        self.sites_after: dict[nn.Module, Site] = {}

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

    def _pauses(self, module: nn.Module) -> bool:
        """A module that is called again is part of its caller's code, unless it is quantized."""
        return len(self._flow.calls.get(module, ())) <= 1 or module in self._layers

    def _method(self, op: Op) -> Method | None:
        """The innermost method around `op` that runs only once."""
        owner = next(filter(self._pauses, reversed(op.modules)), None)
        if owner is None or owner in self._layers:
            return None
        own = [m for m in op.methods if m[0] is owner and self._flow.invocations[m] == 1]
        return own[-1] if own else (owner, "forward")

    def _alike(self, flow: Flow, op: Op) -> list[Op]:
        """Those that the method of `op` counts with it."""
        named = (each for each in flow.ops if each.name == op.name and each.output)
        return [each for each in named if self._method(each) == self._method(op)]

    def _can_catch(self, op: Op | None) -> bool:
        if op is None or op.output is None or self._method(op) is None:
            return False
        counts = {len(self._alike(flow, op)) for flow in (self._flow, self._training) if flow}
        # These are no-ops for some inputs, and a recorded run leaves no-ops out.
        return len(counts) == 1 and op.name not in ("to", "contiguous", "float", "type", "flatten")

    def reaches(self, value: Value, in_own_code: bool = True) -> bool:
        return self._boundary(value) is not None or (
            in_own_code and self._can_catch(value.producer)
        )

    def _scope(self, method: Method) -> Scope:
        return self._scopes.setdefault(method, Scope(*method))

    def _code(self, method: Method) -> OwnCode:
        scope = self._scope(method)
        scope.code = scope.code or OwnCode(self._paths[method[0]])
        return scope.code

    def place(self, value: Value, site: Site) -> None:
        if boundary := self._boundary(value):
            module, after = boundary
            if module is self._model and module not in self._layers:
                # Trainers call a model's `forward` directly, which runs no hook.
                setattr(self._scope((module, "forward")), "after" if after else "before", site)
            elif after:
                module.register_forward_hook(site.after)
                self.sites_after[module] = site
            else:
                module.register_forward_pre_hook(site.before)
            return
        op: Any = value.producer
        method: Any = self._method(op)
        code, alike = self._code(method), self._alike(self._flow, op)
        code.sites[op.name, alike.index(op) + 1], code.counts[op.name] = site, len(alike)
        # The owner's other methods must keep their calls out of this count.
        for other in self._flow.ops:
            if other.name == op.name and (inner := self._method(other)) and inner[0] is method[0]:
                self._code(inner)

    def finish(self) -> None:
        """Adds the hooks that pause the modes, which then lie around all other hooks."""
        for scope in self._scopes.values():
            scope.install()
            for child in self._nearest(scope.model) if scope.code else ():
                assert scope.code
                child.register_forward_pre_hook(scope.code.pause, prepend=True)
                child.register_forward_hook(scope.code.resume, always_call=True)

    def _nearest(self, module: nn.Module) -> list[nn.Module]:
        """The modules below `module` that its code may call, and in which its mode pauses."""
        found = []
        for child in module.children():
            found += [child] * (self._pauses(child) and child in self._paths)
            if not (self._flow.once(child) or child in self._layers):
                found += self._nearest(child)
        return list(dict.fromkeys(found))
