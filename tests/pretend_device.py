"""A pretend accelerator for a CPU-only PyTorch: real values, under the strictest rules of CUDA and MPS.

It refuses tensors from two devices in one operation, float64, and kernels that MPS lacks. It counts the host's waits,
and its memory can be capped. Import it first, in a process of its own: it cannot be undone.
"""

import contextlib
import traceback
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


class Backend(_DummyBackendModule):
    manual_seed = manual_seed_all = staticmethod(torch.default_generator.manual_seed)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def empty_cache(self):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return contextlib.nullcontext()


_setup_privateuseone_for_python_backend("pretend", Backend())
aten = torch.ops.aten
DEVICE = torch.device("pretend", 0)
TRANSFERS = {aten.copy_.default, aten._to_copy.default}
TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
READ_ON_THE_HOST = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
NOT_ON_MPS = {aten.special_log_ndtr.default}


class Memory:
    """The bytes of the device's live storages."""

    def __init__(self):
        self.cap = float("inf")
        self.used = self.peak = self.refusals = 0
        self.known = weakref.WeakSet()

    def claim(self, host):
        storage = host.untyped_storage()
        if storage in self.known:
            return
        if self.used + storage.nbytes() > self.cap:
            self.refusals += 1
            raise torch.OutOfMemoryError("the pretend device is out of memory")
        self.known.add(storage)
        self.used += storage.nbytes()
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self.release, storage.nbytes())

    def release(self, size):
        self.used -= size


memory = Memory()
waits = []  # where in the product the host has waited for the device


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype in (torch.float64, torch.complex128):
            raise TypeError("the pretend device has no float64")
        memory.claim(host)
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)
        self.host = host
        return self

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        torch._C.TensorBase.data.__set__(self, value)
        self.host = value.host

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def note_wait():
    frames = [frame for frame in traceback.extract_stack() if "ddpm_hf" in frame.filename]
    waits.append(f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "a test")


def check_rules(operation, args, kwargs, on_host, is_result_on_device):
    is_indexing = operation in TAKE_HOST_INDICES and isinstance(args[0], DeviceTensor)
    if operation in TRANSFERS:
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        if (on_host or not is_result_on_device) and not is_queued:
            note_wait()
    elif "device" not in kwargs and any(tensor.ndim for tensor in on_host) and not is_indexing:
        raise RuntimeError(f"{operation} got tensors on pretend:0 and on the CPU")
    if operation in READ_ON_THE_HOST:
        note_wait()
    if operation in NOT_ON_MPS:
        raise NotImplementedError(f"{operation} has no kernel on the pretend device")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} got a CPU generator for the pretend device")


def dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    has_device_inputs = len(on_host) < len(tensors)
    target = kwargs.get("device")
    is_result_on_device = has_device_inputs if target is None else target.type == DEVICE.type
    if not has_device_inputs and not is_result_on_device:
        return operation(*args, **kwargs)
    check_rules(operation, args, kwargs, on_host, is_result_on_device)
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    if target is not None and is_result_on_device:
        host_kwargs["device"] = torch.device("cpu")
    result = operation(*host_args, **host_kwargs)
    if operation._schema.is_mutable and result is host_args[0]:
        return args[0]
    return tree_map_only(torch.Tensor, DeviceTensor, result) if is_result_on_device else result


def in_low_precision(operation):
    def autocasting(*args):
        dtype = torch.get_autocast_dtype(DEVICE.type)
        with torch.autocast(DEVICE.type, enabled=False):
            return operation(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), args))

    return autocasting


_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for name in ("conv2d", "linear"):
    _aten.impl(name, in_low_precision(getattr(aten, name).default), "AutocastPrivateUse1")


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


@contextlib.contextmanager
def pretending():
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) goes through the mode
    with torch.autograd.set_multithreading_enabled(False), Mode():
        yield
