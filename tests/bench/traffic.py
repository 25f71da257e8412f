"""The bytes that a forward and backward pass reads and writes under bf16. The count is the same on any machine."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "convolution", "_scaled_dot_product")


class Traffic(TorchDispatchMode):
    """Adds up each operation's inputs and outputs. Views move nothing, and a broadcast input counts once."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not op.is_view and name != "_unsafe_view":
            tensors = [x for x in tree_leaves([args, kwargs, output]) if isinstance(x, torch.Tensor)]
            self.bytes[name] += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return output


def count(model, loss):
    with Traffic() as traffic:
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(model)
        value.backward()
    others = Counter({name: size for name, size in traffic.bytes.items() if not name.startswith(PRODUCTS)})
    largest = ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in others.most_common(5))
    return {
        "products_mb": round((traffic.bytes.total() - others.total()) / 1e6),
        "other_mb": round(others.total() / 1e6),
        "largest": f"({largest})",
    }
