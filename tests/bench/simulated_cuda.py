"""A model of a CUDA device's memory, for any network. The meta device stands in for the GPU.

    with SimulatedCuda() as cuda:
        model.to(DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(x)
        loss.backward()
    print(cuda.peak, cuda.peak_at)

Meta tensors have shapes but no values, so nothing is computed. `LiveBytes` counts their storages, and
`SimulatedCuda` adds what differs on CUDA: autocast, the attention kernels, and copies to and from the host.
Fake CUDA tensors would bring CUDA's own autocast, but autograd refuses them in a CPU build of torch.
"""

import contextlib
import functools
import re
import sys
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
DEVICE = torch.device("meta")
BLOCK = 512  # CUDA's caching allocator rounds every size up to a multiple of this
AUTOCAST_KEY = torch.DispatchKey.AutocastIPU  # an unused dispatch key that runs before autograd, as CUDA's does


def round_up(number, multiple):
    return -(-number // multiple) * multiple


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return [x for item in value for x in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def signature(value):
    """All that an operator's output shapes can depend on, in hashable form."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(signature, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def allocator_of(output):
    """A function that makes new meta tensors like `output`, without keeping `output` alive."""
    if isinstance(output, Tensor):
        return functools.partial(torch.empty_strided, output.shape, output.stride(), dtype=output.dtype, device=DEVICE)
    if isinstance(output, (list, tuple)):
        kind, parts = type(output), [allocator_of(part) for part in output]
        return lambda: kind(part() for part in parts)
    return lambda: output


def model_frame():
    """The innermost file of models/ on the call stack. Autograd's own operators have none."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("models."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}" if frame else "autograd"


class LiveBytes(TorchDispatchMode):
    """Adds up the live storages that operators return on the meta device. Override `run` to count more."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0
        self.peak_at = ""
        self.storages = weakref.WeakSet()
        self.allocators = {}

    def reset_peak(self):
        self.peak = self.live

    def free(self, size):
        self.live -= size

    def workspace(self, op, args):
        """The bytes that an operator holds only while it runs."""
        return 0

    def run(self, op, args, kwargs):
        """Call the operator. Most meta kernels are slow Python, so a repeated call only allocates its outputs."""
        if op.is_view or op._schema.is_mutable:
            return op(*args, **kwargs)
        key = op, signature(args), signature(list(kwargs.items()))
        if key in self.allocators:
            return self.allocators[key]()
        output = op(*args, **kwargs)
        inputs = [x.untyped_storage() for x in tensors_in(args)]
        outputs = tensors_in(output)
        if outputs and all(x.is_meta and x.untyped_storage() not in inputs for x in outputs):
            self.allocators[key] = allocator_of(output)
        return output

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = self.run(op, args, kwargs or {})
        for tensor in tensors_in(output):
            storage = tensor.untyped_storage()
            if tensor.is_meta and storage not in self.storages:
                size = round_up(storage.nbytes(), BLOCK)
                self.storages.add(storage)
                self.live += size
                weakref.finalize(storage, self.free, size)
        held = self.live + self.workspace(op, args)
        if held > self.peak:
            self.peak = held
            self.peak_at = f"{op.overloadpacket.__name__} in {model_frame()}"
        return output


@functools.cache
def autocast_policies():
    """{operator: policy}, from the lists of CUDA's autocast in the header that the installed torch ships."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    policies = {}
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        [entries] = re.findall(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", entries):
            policies[getattr(getattr(aten, name), overload or "default")] = policy
    return policies


def cuda_attention(q, k, v, mask=None, dropout=0.0, is_causal=False, *, scale=None):
    """Flash attention, else the memory-efficient kernel, else plain products, on (batch, heads, tokens, d)."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
    if any(x.stride(-1) != 1 for x in tensors_in([q, k, v, mask])):  # no fused kernel takes such a layout
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, is_causal, scale=scale)[0]
    if mask is None and q.dtype != torch.float32 and q.shape[-1] <= 256:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal, scale=scale)[0]
    if mask is not None:
        keys = k.shape[2]
        if keys % 8:  # the kernel needs aligned rows, so torch makes a padded copy
            mask = F.pad(mask, (0, -keys % 8))[..., :keys]
        mask = mask.expand(*q.shape[:3], keys)
    has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, has_backward, dropout, is_causal, scale=scale)[0]


# Attention's backward pass sums the queries' gradient in float32, in tiles of 128 queries by this many channels.
GRADIENT_TILE = {
    aten._scaled_dot_product_flash_attention_backward.default: 32,
    aten._scaled_dot_product_efficient_attention_backward.default: 128,
}


def blank(*shape, dtype=torch.float32):
    """Zeros on the host that take no memory, whatever their shape."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def is_blank(tensor):
    return not tensor.is_meta and tensor.numel() > 1 and not any(tensor.stride())


def on_host(constructor, *args):
    """Within SimulatedCuda, build a network whose weights are blanks. They count once it moves to the device."""
    with _disable_current_modes(), DEVICE:
        network = constructor(*args)
    return network.cpu()


class SimulatedCuda(LiveBytes):
    """Makes the meta device allocate as CUDA does. Whatever is read back from it is zero, or False.

    torch has no autocast for the meta device, so the CPU's switch and dtype serve for both. Gradient
    checkpointing restores those when it recomputes.
    """

    def __init__(self):
        super().__init__()
        self.weight_cache = {}

    def __enter__(self):
        self.patches = contextlib.ExitStack()
        library = self.patches.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for op, policy in autocast_policies().items():
            library.impl(op, functools.partial(self.autocast_kernel, op, policy), AUTOCAST_KEY.name)
        others = self.patches.enter_context(torch.library._scoped_library("_", "IMPL"))
        others.fallback(torch.library.fallthrough_kernel, AUTOCAST_KEY.name)
        self.patches.enter_context(torch._C._IncludeDispatchKeyGuard(AUTOCAST_KEY))
        self.patches.enter_context(torch._C._SetExcludeDispatchKeyGuard(AUTOCAST_KEY, False))

        for owner, name in [
            (torch.autocast, "__init__"),
            (torch, "is_autocast_enabled"),
            (torch, "get_autocast_dtype"),
        ]:
            self.patches.enter_context(mock.patch.object(owner, name, with_cpu_for_meta(getattr(owner, name))))
        self.patches.enter_context(mock.patch.object(torch, "clear_autocast_cache", self.clear_weight_cache))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.patches.close()

    def clear_weight_cache(self, clear_the_cpus=torch.clear_autocast_cache):
        self.weight_cache.clear()
        clear_the_cpus()

    def cast(self, x, dtype):
        """Autocast keeps its copy of each trainable weight until the outermost autocast block ends."""
        if isinstance(x, (list, tuple)):
            return [self.cast(item, dtype) for item in x]
        if not (isinstance(x, Tensor) and x.is_meta and x.is_floating_point()):
            return x
        is_weight = x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not x._is_view()
        if not (is_weight and torch.is_autocast_cache_enabled()):
            return x.to(dtype)
        if (x, dtype) not in self.weight_cache:
            self.weight_cache[x, dtype] = x.to(dtype)
        return self.weight_cache[x, dtype]

    def autocast_kernel(self, op, policy, *args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(AUTOCAST_KEY)):
            dtypes = {x.dtype for x in tensors_in(args) if x.is_meta and x.is_floating_point()}
            if dtypes and torch.is_autocast_enabled("cpu"):
                is_lowered = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and torch.float32 not in dtypes)
                args = self.cast(args, torch.get_autocast_dtype("cpu") if is_lowered else torch.float32)
            if dtypes and op is aten.scaled_dot_product_attention.default:
                return cuda_attention(*args, **kwargs)
            return op(*args, **kwargs)

    def workspace(self, op, args):
        if op not in GRADIENT_TILE:
            return 0
        batch, heads, queries, width = args[1].shape
        rows = batch * heads * round_up(queries, 128)
        return 4 * rows * (round_up(width, GRADIENT_TILE[op]) + 1)  # and one softmax statistic for each row

    def run(self, op, args, kwargs):
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return blank(dtype=args[0].dtype).item()
        if op.overloadpacket is aten.to:  # which is not decomposed yet if another dispatch mode calls it
            device = kwargs.get("device") or args[1]
            return self.run(aten._to_copy.default, args[:1], {"device": device})
        if op in (aten._to_copy.default, aten.clone.default):
            [source] = args
            to_host = kwargs.get("device", source.device) != DEVICE
            if to_host and (source.is_meta or is_blank(source)):
                return blank(*source.shape, dtype=kwargs.get("dtype", source.dtype))
        return super().run(op, args, kwargs)


def with_cpu_for_meta(function):
    def wrapper(*args, **kwargs):
        args = ["cpu" if arg == DEVICE.type else arg for arg in args]
        kwargs = {name: "cpu" if arg == DEVICE.type else arg for name, arg in kwargs.items()}
        return function(*args, **kwargs)

    return wrapper
