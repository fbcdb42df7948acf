"""A second device, "gpu", in host memory. Importing this changes torch for the whole process.

As on a GPU, its tensors raise when they meet the CPU's, and autograd gives it a thread of its own.
"""

import torch
from torch.utils import _pytree, backend_registration

aten = torch.ops.aten
settings = {"has_float64": True}
host_transfers = []  # The operators that would wait for the host.


class _Backend(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("gpu", _Backend())
GPU = torch.device("gpu:0")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_MAY_MIX = {"copy_", "_copy_from", "_to_copy", "_has_compatible_shallow_copy_type"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_on_host, _on_device = {}, {}


def _pointed_at(storage, tensor, like):
    layout = like.storage_offset(), list(like.shape), list(like.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *layout)
    return tensor


def _host_view(tensor):
    storage = _on_host.get(tensor.untyped_storage()._cdata)
    if storage is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return _pointed_at(storage, torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor)


def _device_storage(storage):
    key = storage._cdata, storage.data_ptr()
    if key not in _on_device:
        made = torch._C._construct_storage_from_data_pointer(key[1], GPU, storage.nbytes())
        _on_device[key], _on_host[made._cdata] = made, storage
    return _on_device[key]


def _device_view(tensor):
    if tensor.dtype == torch.float64 and not settings["has_float64"]:
        raise TypeError("this device has no float64")
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _pointed_at(_device_storage(tensor.untyped_storage()), empty, tensor)


def _run(op, *args, **kwargs):
    name, views = op.overloadpacket.__name__, []

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu") if value.type == "gpu" else value
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{op} got the CPU's generator")
        if not isinstance(value, torch.Tensor):
            return value
        if value.device.type == "gpu":
            views.append((_host_view(value), value))
            return views[-1][0]
        is_index = name in _INDEXING and value is not args[0] and not value.is_floating_point()
        if value.dim() and name not in _MAY_MIX and not is_index:
            raise RuntimeError(f"{op} got tensors on two devices")
        host_transfers.extend([name] * (name in ("copy_", "_copy_from")))
        return value

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        for view, original in views:
            if value is view:  # Changed in place, and perhaps resized.
                if any(f(view) != f(original) for f in _GEOMETRY):
                    _pointed_at(_device_storage(view.untyped_storage()), original, view)
                return original
        return _device_view(value)

    given, named = _pytree.tree_map(to_host, (args, kwargs))
    host_transfers.extend([name] * (name == "_local_scalar_dense"))
    if name == "_copy_from":
        given[1].copy_(given[0])
        return args[1]
    given = [  # Python sees a wrapped number as a number.
        torch.tensor(v, device="cpu") if str(a.type) == "Tensor" and not torch.is_tensor(v) else v
        for a, v in zip(op._schema.arguments, given, strict=False)
    ]
    with torch.no_grad():
        return _pytree.tree_map(to_device, op(*given, **named))


_GEOMETRY = torch.Tensor.size, torch.Tensor.stride, torch.Tensor.data_ptr
_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_libraries[0].fallback(_run, "PrivateUse1")
for _name in ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
    _op = getattr(aten, _name).default
    _libraries[1].impl(_op, lambda *a, _op=_op, **k: _run(_op, *a, **k), "PrivateUse1")

torch.Tensor.is_mps = property(lambda t: t.device.type == "gpu" and not settings["has_float64"])
_deepcopy = torch.Tensor.__deepcopy__


def _copied(tensor, memo):
    """The device cannot allocate a bare storage."""
    if tensor.device.type != "gpu" or type(tensor) is not torch.Tensor:
        return _deepcopy(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


torch.Tensor.__deepcopy__ = _copied
