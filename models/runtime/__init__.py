"""What training needs besides a model: devices, collectives, random numbers, checkpoints and printing."""
