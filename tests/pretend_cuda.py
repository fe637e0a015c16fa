"""A stand-in for a card: tensors that say they are on CUDA, and keep their numbers on the host.

Torch's meta and fake tensors hold no numbers, so they stop at the first refit or input check.
These go through any call. They refuse what CUDA would refuse: an operation on two devices, a NumPy
view, and, while a graph is captured, a wait for the device or a copy from the host. A captured
graph replays the operations without the Python around them, as a real one does.
"""

import copy
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from bayesband.backend import arrays, cuda
from bayesband.backend.cpu import Tape

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
# A build of torch without CUDA refuses that device, so below Python the card is the meta device.
_META = torch.device("meta")
_aten = torch.ops.aten
_COPIES = (_aten.copy_, _aten._to_copy)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_WAITING = (_aten._linalg_check_errors, _aten._linalg_eigh, _aten._linalg_svd)
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_graph = None
"""While a graph is captured, the list of its calls."""


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_meta = CARD, True, False

    @staticmethod
    def __new__(cls, numbers):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            numbers.shape,
            strides=numbers.stride(),
            storage_offset=numbers.storage_offset(),
            dtype=numbers.dtype,
            device=_META,
        )
        tensor.numbers = numbers
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def data_ptr(self):
        return self.numbers.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a CUDA tensor to numpy")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        twin = OnCard(copy.deepcopy(self.numbers, memo))
        twin._is_param = getattr(self, "_is_param", False)  # how torch knows a subclass's Parameter
        return twin

    def __reduce_ex__(self, protocol):
        return OnCard, (self.numbers,)

    def __getitem__(self, index):
        return super().__getitem__(_with_tensors(index))

    def __setitem__(self, index, value):
        if not torch.is_tensor(value):
            value = torch.full((), value, dtype=self.dtype, device=CARD)
        super().__setitem__(_with_tensors(index), value)

    def __repr__(self):
        return f"OnCard({self.numbers!r})"


def _with_tensors(index):
    """Torch would put a list of indices on the meta device, which loses them."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(
        torch.tensor(part) if isinstance(part, list | range | np.ndarray) else part
        for part in parts
    )


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = HOST if torch.device(device) == HOST else CARD

    device = property(lambda self: self._device)


def _to_host(value):
    if isinstance(value, torch.device):
        return HOST
    return value.numbers if isinstance(value, OnCard) else value


def _dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if any(tensor.is_meta for tensor in tensors):
        raise NotImplementedError(f"the stand-in for CUDA lost an input of {operation}")
    reads_card, wanted = any(isinstance(t, OnCard) for t in tensors), kwargs.get("device")
    gives_card = reads_card if wanted is None else wanted == _META
    if not reads_card and not gives_card:
        return operation(*args, **kwargs)
    from_host = [t for t in tensors if not isinstance(t, OnCard) and t.dim()]
    kind = operation.overloadpacket
    if kind in _INDEXING and isinstance(args[0], OnCard):
        strays = [t for t in from_host if not any(t is index for index in args[1])]
    else:
        strays = [] if kind in _COPIES or wanted else from_host
    if strays:
        raise RuntimeError(f"{operation} got tensors on both the CPU and CUDA")
    is_transfer = from_host or not gives_card or (kind in _COPIES and args[0].device != CARD)
    if _graph is not None and (is_transfer or _waits(operation, tensors)):
        raise RuntimeError(f"{operation} needs the host, so a CUDA graph cannot hold it")

    call = partial(operation, *tree_map(_to_host, args), **tree_map(_to_host, kwargs))
    if operation._schema.is_mutable:
        reshapes = torch.Tag.inplace_view in operation.tags
        call() if _graph is None or reshapes else _graph.append(call)
        if reshapes:  # the wrapper has a shape of its own
            with torch._C._DisableTorchDispatch(), _as_meta():
                operation(*args, **kwargs)
        outs = [kwargs[a.name] for a in operation._schema.arguments if a.is_out] or [args[0]]
        return (outs[0] if len(outs) == 1 else tuple(outs)) if operation._schema.returns else None
    result = call()
    if _graph is not None and not operation.is_view:
        _graph.append(lambda: tree_map(torch.Tensor.copy_, result, call()))
    return tree_map_only(torch.Tensor, OnCard, result) if gives_card else result


@contextmanager
def _as_meta():
    with torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        yield


def _waits(operation, tensors):
    if operation.overloadpacket in _INDEXING:
        return any(tensor.dtype == torch.bool for tensor in tensors[1:])
    return operation.overloadpacket in _WAITING or bool(_WAITING_TAGS & set(operation.tags))


class _Card(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _as_inner_device(value):
    is_card = isinstance(value, str | torch.device) and str(value) in ("cuda", "cuda:0")
    return _META if is_card else value


class _Devices(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **(kwargs or {}))
        args = tuple(map(_as_inner_device, args))
        kwargs = {name: _as_inner_device(value) for name, value in (kwargs or {}).items()}
        # Constructors from data move it to the device without passing through the dispatcher.
        if function is torch.Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": _as_inner_device(args[0].device), **kwargs}
            function, args = torch.tensor, args[1:]
        if function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], OnCard):
            device = kwargs.pop("device", None) or HOST
            return function(*args, **kwargs).to(device)
        return function(*args, **kwargs)


def _kernels(launches, runs, device):
    tape = Tape([replace(x, arguments=tree_map(_to_host, x.arguments)) for x in launches], runs)
    return lambda repeats=1: tape(repeats) if _graph is None else _graph.append(tape)


def _capture(step, device):
    global _graph
    _graph = calls = []
    try:
        step()
    finally:
        _graph = None

    def replay():
        for call in calls:
            call()

    return replay


@contextmanager
def pretend_cuda():
    with (
        patch.multiple(torch.cuda, current_device=lambda: 0, device_count=lambda: 1),
        patch.object(torch.cuda, "synchronize", lambda *_: None),
        patch.object(torch, "Generator", _Generator),
        patch.object(arrays, "_why_not_cuda", lambda: None),
        patch.multiple(cuda, Kernels=_kernels, capture=_capture),
        _Devices(),
        _Card(),
    ):
        yield CARD
