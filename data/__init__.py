"""Datasets and batches, the file formats that they come from, and a script's flags and logs."""

import importlib

importlib.import_module(__name__.removesuffix("data") + "models.compat")  # release 0.1's import paths
