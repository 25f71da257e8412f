"""The sizes of the pose model, each with its recipe."""

from typing import Any

# fmt: off
TINY: dict[str, Any] = dict(
    model=dict(model_channels=32, embed_channels=128, channel_mult=(1, 1), num_res_blocks=1, attention_levels=(0, 1),
               dropout=0.0),
    # The released map's radius and distances are for 256 pixels, and say too little at 32.
    pose_map=dict(radius=1, distance_scale=8.0), prediction="v",
    sampling=dict(steps=10, guidance=1.5, clip=True), adam=dict(betas=(0.9, 0.99)),
    flags=dict(size=(32, 32), steps=1200, batch_size=4, lr=2e-3, warmup_steps=100, ema_decay=0.99, workers=1),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | dict(model_channels=64, embed_channels=256, channel_mult=(1, 2, 2, 4),
                               attention_levels=(2, 3)),
    pose_map=dict(radius=2, distance_scale=2.0), sampling=dict(steps=25, guidance=2.0, clip=True),
    flags=TINY["flags"] | dict(size=(128, 96), steps=100_000, batch_size=8, lr=2e-4, warmup_steps=1000, ema_decay=0.999,
                               workers=4),
)
BASE: dict[str, Any] = dict(  # PIDM as released: photos squashed to a square
    model={}, pose_map=dict(radius=4, distance_scale=1.0), prediction="noise", sampling={},
    adam=dict(betas=(0.9, 0.999)),
    flags=dict(size=(256, 256), epochs=300, batch_size=4, lr=2e-5, warmup_steps=5000, decay_steps=0, ema_decay=0.9999,
               workers=8),
)
NPU = BASE | dict(model=dict(dropout=0.0), flags=BASE["flags"] | dict(size=(256, 192), epochs=100, batch_size=8))
PRESETS: dict[str, dict[str, Any]] = {"tiny": TINY, "small": SMALL, "base": BASE, "npu": NPU}
# fmt: on
