"""Reading and writing users' files: manifests, tables, images and videos."""
