"""The checks that need a GPU. docs/gpu.md describes them, and checks.py lists them."""
