"""Datasets, batches, file formats, and the scripts' flags and logs. Start reading at loader.py."""

import importlib

# Keep release 0.1's import paths working.
importlib.import_module(__name__.removesuffix("data") + "models.compat")
