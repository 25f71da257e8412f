"""Networks, diffusion maths, exchanges between ranks and checkpoint files."""
