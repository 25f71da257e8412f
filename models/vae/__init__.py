"""Autoencoders (VAEs) between pixels and latents. base.py has the interface that they share."""
