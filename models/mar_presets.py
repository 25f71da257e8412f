"""The sizes of the masked autoregressive model, each with its recipe."""

from typing import Any

from models import uva

KL16 = "pretrained_models/vae/kl16.ckpt"  # where the original script looks


def sized(width: int, depth: int, heads: int, head_depth: int, head_width: int) -> dict[str, Any]:
    stack = {"embed_dim": width, "depth": depth, "num_heads": heads}
    stacks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    return stacks | {"diffloss_d": head_depth, "diffloss_w": head_width}


# fmt: off
TINY: dict[str, Any] = dict(
    model=sized(64, 2, 4, 2, 64) | dict(attn_dropout=0.0, proj_dropout=0.0, position_deviation=0.5,
                                         frames_share_mask=False),
    vae="patch", previews=8, adam=dict(betas=(0.9, 0.99)),
    mask_ratio=dict(low=0.05, deviation=0.6),  # late iterations, which hide little, need training too
    # The "100" spacing starts at t = 999, where a briefly trained head blows up.
    sampling=dict(respacing="even25", iterations=64, temperature=0.7),
    flags=dict(size=(32, 32), frames=4, steps=6000, batch_size=16, lr=2e-3, warmup_steps=100, weight_decay=0.0,
               grad_clip=1.0, ema_decay=0.99, noise_draws=2, window="random", stretch=False, workers=0,
               sample_every=3000, save_every=500),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | sized(384, 4, 6, 3, 512),
    flags=TINY["flags"] | dict(size=(128, 128), steps=50_000, lr=3e-4, warmup_steps=1000, workers=4),
)
BASE: dict[str, Any] = dict(  # the recipe of the GIF script: a constant rate, and neither clipping nor an average
    model=sized(768, 12, 12, 6, 1024), vae=KL16, previews=1, adam=dict(betas=(0.9, 0.999)),
    mask_ratio=dict(low=0.7, deviation=0.25), sampling=uva.SAMPLING,
    flags=dict(size=(256, 256), frames=4, steps=10_000, batch_size=4, lr=1e-4, warmup_steps=0, decay_steps=0,
               weight_decay=0.01, grad_clip=0.0, ema_decay=0.0, noise_draws=1, window="first", stretch=True, workers=4,
               sample_every=100, save_every=1000),
)
LARGE = BASE | dict(model=sized(1024, 16, 16, 8, 1280))
HUGE = BASE | dict(model=sized(1280, 20, 16, 12, 1536))
PRESETS: dict[str, dict[str, Any]] = {"tiny": TINY, "small": SMALL, "base": BASE, "large": LARGE, "huge": HUGE}
# fmt: on
