"""The networks and the diffusion maths, with their presets and the runtime that trains them."""
