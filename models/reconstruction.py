"""The autoencoder's pipeline, which train_vae.py trains and eval_vae.py scores: its config, network and loss."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from models.metrics import LPIPS, VAELoss, load_lpips
from models.presets.vae import KINDS, build_autoencoder, new_autoencoder, original_keys
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import Config, Frames, ModelConfig, Size, plain
from models.runtime.console import print0, require
from models.runtime.distributed import on_rank_zero
from models.vae.base import Autoencoder, check_size
from models.vae.patch import fit_pca_autoencoder


@dataclass(frozen=True)
class TrainedShape(Config):
    """The defaults are those at which Open-Sora scores its released VAE."""

    size: Size = (256, 256)
    frames: Frames = 17


@dataclass(frozen=True, kw_only=True)
class AutoencoderConfig(ModelConfig):
    kind: str = ""
    model: Any = None  # that kind's config
    sampling: TrainedShape = TrainedShape()
    latent_scale: Any = None  # the factor on the latents at the last save: a number, or one a channel

    free_of_weights = ("model.deviation",)

    def __post_init__(self) -> None:
        require(self.kind in KINDS, f"--preset {self.preset} needs --init, the autoencoder to start from")
        self.convert_field("model", KINDS[self.kind].config_class)
        super().__post_init__()

    def deciders(self) -> dict[str, str]:
        deciders = {"kind": "--preset", "sampling": "--size or --frames", "latent_scale": "training"}
        return super().deciders() | deciders | ({} if KINDS[self.kind].is_small else {"model": "--init"})

    def check_trainable(self) -> None:
        message = f"--init: the {self.kind} autoencoder cannot be trained here, only used"
        require(KINDS[self.kind].is_trainable, message)


@dataclass
class Reconstruction:
    config: AutoencoderConfig
    model: Autoencoder
    objective: VAELoss
    lpips: LPIPS | None
    original_keys: dict[str, Any] | None  # a fine-tuned VAE is saved under its original's keys

    @classmethod
    def build(
        cls,
        config: AutoencoderConfig,
        start: Checkpoint | None,  # from `read_autoencoder`; without it, the network is new
        objective: VAELoss,
        lpips_files: Iterable[Path] = (),
        seed: int = 0,  # of new weights
        videos: Iterable[Tensor] = (),  # from whose PCA a new patch autoencoder starts
        cpu_group: dist.ProcessGroup | None = None,  # all ranks, of which the first computes that
    ) -> "Reconstruction":
        """All parts, on the CPU."""
        torch.manual_seed(seed)
        if start:
            model = build_autoencoder(start | {"config": plain(config)})
        elif config.kind == "patch":
            model = on_rank_zero(lambda: fit_pca_autoencoder(config.model, videos), cpu_group)
        else:
            model = new_autoencoder(config.kind, config.model)
        check_size(config.sampling.size, model.stride)
        lpips = load_lpips(list(lpips_files)) if lpips_files else None
        if not lpips:
            print0("without --lpips, the loss leaves the perceptual term out")
        return cls(config, model, objective, lpips, original_keys(start) if start else None)

    def to(self, device: torch.device) -> None:
        self.model.to(device)
        if self.lpips:
            self.lpips.to(device)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def metadata(self) -> Checkpoint:
        """What model.pt holds besides the network's weights."""
        config = replace(self.config, latent_scale=torch.as_tensor(self.model.scale).squeeze().tolist())
        return {"task": "vae", "config": plain(config), "original_keys": self.original_keys}
