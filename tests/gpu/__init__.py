"""The checks that need a GPU. tests/README.md describes them, and checks.py lists them."""
