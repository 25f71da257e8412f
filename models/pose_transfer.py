"""The pose pipeline, from a photo and a pose to an image: its config, network and objective."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from models.forks import build_network, network_name
from models.pose_map import PoseMap
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import ModelConfig, merge, plain
from models.runtime.console import require
from models.runtime.distributed import freeze, to_device
from models.runtime.rng import BatchRNG
from models.vae.base import to_video


@dataclass(frozen=True, kw_only=True)
class PoseTransferConfig(ModelConfig):
    model: PoseConfig = PoseConfig()
    prediction: Literal["noise", "v"] = "noise"
    pose_map: PoseMap = PoseMap()
    sampling: PoseSampling = PoseSampling()

    free_of_weights = ("model.dropout",)

    def deciders(self) -> dict[str, str]:
        deciders = {"prediction": "--prediction", "sampling.size": "--size"}
        channels = dict.fromkeys(("model.in_channels", "model.out_channels"), "the task")
        return super().deciders() | deciders | channels


@dataclass
class PoseTransfer:
    config: PoseTransferConfig
    model: PoseUNet
    objective: PoseDiffusion
    channels_last: bool = False  # the memory format of the network's inputs

    @classmethod
    def build(
        cls,
        config: PoseTransferConfig,
        start: Checkpoint | None,  # the weights; without them, the network is new
        network: type | None = None,  # a fork's subclass of PoseUNet
        seed: int | None = None,  # of new weights; without one, `start` must have all
    ) -> "PoseTransfer":
        if not start:
            unet = config.model
            require(
                unet.model_channels % 32 == 0, "model.model_channels must be a multiple of GroupNorm's 32"
            )
            has_levels = max(unet.attention_levels, default=0) < len(unet.channel_mult)
            require(has_levels, "model.attention_levels must be below the length of model.channel_mult")
        model = build_network(PoseUNet, network, config, start, seed)
        return cls(replace(config, network=network_name(network)), model, PoseDiffusion(config.prediction))

    @classmethod
    def load(
        cls,
        start: Checkpoint,  # from presets/pose.py's `read_pose`
        device: torch.device,
        precision: str = "fp32",
        network: type | None = None,
        **sampling: Any,  # fields of PoseSampling
    ) -> "PoseTransfer":
        """A trained model, frozen."""
        pipeline = cls.build(
            PoseTransferConfig.of(merge(start["config"], {"sampling": sampling})), start, network
        )
        freeze(pipeline.model, precision, device)
        return pipeline

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def metadata(self) -> Checkpoint:
        """What model.pt holds besides the network's weights."""
        return {"task": "pose", "config": plain(self.config)}

    def encode_batch(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """The sources, targets and targets' pose maps, (2 B, C, H, W). Each photo of a pair is the source once."""
        photos = to_video(batch["photos"], self.device)  # (B, 2, 3, H, W) in [-1, 1]
        poses = to_device(batch["poses"], self.device) / 255  # (B, 2, 20, H, W) in [0, 1]
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        pairs = photos, photos.flip(1), poses.flip(1)
        source, target, pose = (x.flatten(0, 1).contiguous(memory_format=layout) for x in pairs)
        return source, target, pose

    def generate(
        self,
        source: Tensor,  # (B, 3, H, W) in [-1, 1]
        pose: Tensor,  # (B, 20, H, W) in [0, 1]
        positions: range,  # of these among all samples, which with the seed gives their noise
        seed: int,
        sampling: PoseSampling | None = None,  # by default, the config's
        edit: tuple[Tensor, Tensor] | None = None,  # an image, and a mask that is 1 where it is redrawn
    ) -> Tensor:
        """Images as clips of one frame, (B, 3, 1, H, W), not clamped."""
        rng = BatchRNG(seed, "sample", 0, positions, self.device)
        images = self.objective.sample(
            self.model, source, pose, sampling or self.config.sampling, rng, edit
        )
        return images[:, :, None]
