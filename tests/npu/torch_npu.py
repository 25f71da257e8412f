"""A simulated Ascend device. It computes on the CPU, and checks only where tensors are and what Ascend refuses.

It rests on a private torch API, and needs a process of its own. It says nothing about real kernels.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
MIXING = (aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type)
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
NO_LAYOUT = "Ascend has no channels-last layout"
reads = []  # one entry each time the host waits for a value


class Backend(_DummyBackendModule):
    config = SimpleNamespace(allow_internal_format=True)

    def set_device(self, index):
        pass

    def synchronize(self):
        pass

    def is_bf16_supported(self):
        return True

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64, "Ascend has no float64"
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="npu:0"
        )
        tensor.holder = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def contiguous(self, memory_format=torch.contiguous_format):
        assert memory_format == torch.contiguous_format or self.is_contiguous(memory_format=memory_format), NO_LAYOUT
        return super().contiguous(memory_format=memory_format)

    def to(self, *args, **options):
        assert options.get("memory_format") in (None, torch.contiguous_format, torch.preserve_format), NO_LAYOUT
        return super().to(*args, **options)

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.holder = other.holder


def dispatch(func, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    inside, target = any(isinstance(x, OnDevice) for x in leaves), kwargs.get("device")
    on_device = inside if target is None else torch.device(target).type == "npu"
    if not inside and not on_device:
        return func(*args, **kwargs)
    checked = args[:1] if func.overloadpacket in INDEXING else [] if func.overloadpacket in MIXING else leaves
    for x in checked:
        assert not (type(x) in (torch.Tensor, torch.nn.Parameter) and x.dim() and inside), f"{func} got a CPU tensor"
        assert not isinstance(x, torch.Generator), f"{func} got a CPU generator"
    to_host = func is aten.copy_.default and not isinstance(args[0], OnDevice)
    if to_host or not on_device or func.overloadpacket in (aten._local_scalar_dense, aten.item, aten.nonzero):
        reads.append(func)
    wrappers = {id(x.holder if isinstance(x, OnDevice) else x): x for x in leaves if isinstance(x, torch.Tensor)}
    args, kwargs = tree_map(lambda x: x.holder if isinstance(x, OnDevice) else x, (args, kwargs))
    result = func(*args, **kwargs | ({"device": "cpu"} if target is not None else {}))

    def wrap(x):
        if not isinstance(x, torch.Tensor) or not on_device:
            return x
        return wrappers[id(x)] if id(x) in wrappers and func._schema.is_mutable else OnDevice(x)

    return tree_map(wrap, result)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def attention(q, k, v, attn_mask=None, original=torch.nn.functional.scaled_dot_product_attention, **options):
    """What op-plugin's fused kernel takes. Before release 26.1, nothing broadcasts the mask for it."""
    if isinstance(q, OnDevice):
        batch, heads, queries, _ = q.shape
        assert heads <= 2048, "Ascend's fused attention takes at most 2,048 heads"
        if attn_mask is not None:
            shapes = [(*front, queries, k.shape[2]) for front in ((), (1, 1), (batch, 1), (batch, heads))]
            assert attn_mask.dtype == torch.bool, "Ascend's fused attention takes only a boolean mask"
            assert attn_mask.shape in shapes, f"Ascend's fused attention takes no mask of {attn_mask.shape}"
    return original(q, k, v, attn_mask, **options)


def tensor(values, *, device=None, original=torch.tensor, **options):
    return original(values, **options).to(device) if device is not None else original(values, **options)


def init_process_group(backend, original=dist.init_process_group, **options):
    assert not Backend.config.allow_internal_format
    original("cpu:gloo,npu:gloo" if backend == "hccl" else "cpu:gloo", **options)


_setup_privateuseone_for_python_backend("npu", Backend())
autocast = torch.library.Library("_", "IMPL")
autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.autograd.set_multithreading_enabled(False)
torch.tensor, torch.nn.functional.scaled_dot_product_attention = tensor, attention
dist.init_process_group, dist.Backend.default_device_backend_map["npu"] = init_process_group, "hccl"
Mode().__enter__()
