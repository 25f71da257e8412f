"""For each task: its table of presets, and a configured model from a preset or a checkpoint."""
