"""A simulated NPU, which torch_npu.py registers as a device."""

from pathlib import Path

import pytest
import torch.utils.backend_registration


def with_npu():
    """The line of code after which `import torch_npu` finds the simulation. Skips the test on too old a torch."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device that is written in Python")
    return f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
