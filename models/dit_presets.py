"""The sizes of the text-to-video model, each with a recipe that suits it."""

from typing import Any

from models import open_sora

# fmt: off
TINY: dict[str, Any] = dict(
    model=dict(hidden_size=64, depth=2, num_heads=4, patch_size=(1, 1, 1), caption_channels=64, pred_sigma=False,
               frame_embedding=True),
    vae=dict(source="patch"), text=dict(source="words", normalize=True),
    rflow=dict(use_timestep_transform=False, shift=4.0), iddpm=dict(guided_channels=None, schedule="cosine", clip=4.0),
    sampling=dict(steps=20, guidance=3.0), adam=dict(betas=(0.9, 0.99), eps=1e-8),
    frozen=["fps_embedder"],  # with few clips, the frame rate would give a clip away and the caption go unread
    flags=dict(size=(32, 32), frames=8, steps=3600, batch_size=8, lr=2e-3, warmup_steps=100, workers=0),
)
DEMO: dict[str, Any] = TINY | dict(  # for the autoencoder of train_vae.py --preset demo, with one token for each frame
    vae=dict(source="runs/demo-vae"),
    rflow=dict(use_timestep_transform=False, shift=0.8), sampling=dict(steps=20, guidance=1.5),
    flags=TINY["flags"] | dict(steps=2400, batch_size=32, lr=5e-3, decay_steps=1200),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | dict(hidden_size=384, depth=6, num_heads=6, patch_size=(1, 2, 2), caption_channels=512),
    sampling=dict(steps=30, guidance=4.0), frozen=[],
    flags=dict(size=(128, 128), frames=16, steps=50_000, batch_size=16, lr=3e-4, warmup_steps=1000, workers=4),
)
BASE = SMALL | dict(
    model=SMALL["model"] | dict(hidden_size=768, depth=12, num_heads=12, caption_channels=768),
    flags=SMALL["flags"] | dict(size=(256, 256), steps=200_000, batch_size=4, lr=2e-4),
)
XL: dict[str, Any] = dict(  # Open-Sora 1.2's last stage
    model={}, vae=dict(source=open_sora.VAE), text=dict(source=open_sora.TEXT_ENCODER, normalize=False),
    rflow={}, iddpm={}, sampling=dict(steps=30, guidance=7.0), adam=dict(betas=(0.9, 0.999), eps=1e-15),
    frozen=["y_embedder"],
    flags=dict(size=(256, 256), frames=51, steps=30_000, batch_size=1, lr=1e-4, warmup_steps=1000, workers=8,
               decay_steps=0, grad_checkpoint=True,
               masks="random=0.01,interpolate=0.002,quarter_random=0.002,quarter_head=0.002,quarter_tail=0.002,"
                     "quarter_head_tail=0.002,image_head=0.22,image_tail=0.005,image_head_tail=0.005"),
)
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "base": BASE, "xl": XL}
# fmt: on
