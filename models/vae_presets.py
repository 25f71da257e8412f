"""Our own autoencoders, each with its recipe, and the recipe for fine-tuning any other."""

from typing import Any

# fmt: off
TINY: dict[str, Any] = dict(
    kind="patch", model=dict(stride=8, channels=12, width=64), adam=dict(betas=(0.9, 0.99)),
    flags=dict(size=(32, 32), frames=8, steps=4000, batch_size=8, lr=2e-3, warmup_steps=100, workers=0,
               pixel_loss="l2", latent_noise=0.0, straighten=False),
)
SMALL: dict[str, Any] = TINY | dict(
    model=dict(stride=8, channels=16, width=256),
    flags=TINY["flags"] | dict(size=(128, 128), frames=4, steps=50_000, lr=5e-4, warmup_steps=1000, workers=4),
)
DEMO: dict[str, Any] = TINY | dict(
    kind="tile", model={},
    flags=TINY["flags"] | dict(frames=3, steps=7000, batch_size=12, lr=4e-3, decay_steps=4200, latent_noise=0.14,
                               straighten=True),
)
FINETUNE: dict[str, Any] = dict(  # for the architecture that --init brings, as in Open-Sora 1.2's last stage
    kind=None, adam=dict(betas=(0.9, 0.999)),
    flags=dict(size=(256, 256), frames=17, steps=10_000, batch_size=1, lr=1e-5, warmup_steps=0, decay_steps=0,
               pixel_loss="l1", latent_noise=0.0, straighten=False, workers=4),
)
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "finetune": FINETUNE}
# fmt: on
