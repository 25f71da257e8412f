"""What training needs besides a model: devices and collectives, random numbers, checkpoints and console output."""
