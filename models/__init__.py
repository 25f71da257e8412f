"""The networks and the diffusion maths, with their presets and the runtime that trains them."""

from . import compat  # noqa: F401  (keeps release 0.1's import paths working)
