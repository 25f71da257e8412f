"""Media files, manifests, buckets, built-in sets, and the log and report of a run."""
