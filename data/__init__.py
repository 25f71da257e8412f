"""Datasets, batches, file formats, and the scripts' flags and logs. Start reading at loader.py."""
