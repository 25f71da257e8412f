"""One file for each task: its table of presets, and how a preset or a checkpoint configures a model."""
