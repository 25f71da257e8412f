"""The text-to-video pipeline: a config, the network, its encoders and its objective, for training and sampling.

`TextToVideo.build` makes the parts from a `DiTConfig`, `encode_batch` gives a training step its inputs, and
`generate` samples. A long video is made in loops: clips that each continue from the last frames of the one before.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from models.conditioning import (
    Condition,
    Network,
    caption_layers,
    guided_predictor,
    paste_into,
    unguided_predictor,
)
from models.diffusion import MULTISTEP_SAMPLERS, Objective, Predict, RectifiedFlow
from models.dit_config import NETWORKS, DiTConfig, Sampling
from models.experts import Adapters, Experts, sort_adapters
from models.forks import build_network, network_name
from models.layers import reuse_outputs
from models.lora import adapter_rank, add_lora, attach_lora
from models.offload import HostWeights, one_turn, place
from models.presets import dit, wan, wan_experts
from models.presets.vae import FITTED, autoencoder_for
from models.runtime.adapters import base_weights, merge_lora
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import merge, plain
from models.runtime.console import InputError, list_some, print0, require
from models.runtime.distributed import freeze, moved_to, on_rank_zero, rank_zero_first, to_device
from models.runtime.fp8 import split_scales
from models.runtime.pretrained import absolute_name, exists
from models.runtime.rng import BatchRNG
from models.runtime.weights import fingerprint
from models.sequence_parallel import Group
from models.stdit import STILL_FPS, STDiT3, STDiTConfig
from models.text_encoder import TextEncoder, batch_features, encode_text
from models.vae.base import (
    Autoencoder,
    describe_autoencoder,
    embedded_weights,
    encode_video,
    to_frames,
    to_video,
)
from models.vae.patch import PatchConfig, fit_pca_autoencoder
from models.vae.pixel import fit_pixels
from models.wan_image import NEEDS_IMAGE, first_frame_clip, given_images, image_channels


def _load_text_encoder(config: DiTConfig, start: Checkpoint | None, precision: str) -> TextEncoder:
    source = config.text.source
    if config.text.fingerprint and source != "words" and not exists(source):
        raise InputError(f"the model's text encoder {source} is not there. --text-encoder says where it is")
    encoder = config.text_encoder()
    encoder.load(precision)
    if not start:
        return encoder
    name, width = encoder.source, config.model.caption_channels
    require(
        encoder.width == width,
        f"--text-encoder {name} has {encoder.width} channels, but the model takes {width}",
    )
    if start["config"]["text"].get("fingerprint") not in (None, encoder.fingerprint):
        require(
            not config.text.fingerprint,
            f"the text encoder {name} has changed since training: give --text-encoder",
        )
        print0(f"--text-encoder {name} is not the one that this model was trained with")
    return encoder


def _fit_autoencoder(config: DiTConfig, videos: Iterable[Tensor]) -> Autoencoder:
    if config.vae.source == "pixel":
        return fit_pixels(config.pixel, videos)
    return fit_pca_autoencoder(PatchConfig(), videos)


def _fit_network(config: DiTConfig, vae: Autoencoder, encoder: TextEncoder, has_weights: bool) -> DiTConfig:
    """A new network takes its channels from the encoders and the objective. Stored weights must have them."""
    model = config.model
    lacks_variance = config.objective == "iddpm" and isinstance(model, STDiTConfig) and not model.pred_sigma
    if has_weights:
        message = f"--vae has {vae.channels} latent channels, but the model takes {model.in_channels}"
        require(vae.channels == model.in_channels, message)
        require(
            not lacks_variance,
            "--objective iddpm needs a model that predicts a variance, and these weights do not",
        )
        return config
    channels = {"in_channels": vae.channels, "caption_channels": encoder.width}
    return config.changed({"model": channels | ({"pred_sigma": True} if lacks_variance else {})})


@dataclass
class TextToVideo:
    config: DiTConfig
    model: Network
    vae: Autoencoder
    text_encoder: TextEncoder
    objective: Objective
    group: Group | None = None  # sequence-parallel ranks, which work on the same clips together
    scales: dict[str, float] = field(default_factory=dict)  # of frozen fp8 matrices, which `to` applies
    experts: Experts | None = None  # `model` and its other half
    hosts: list[HostWeights] = field(default_factory=list)  # any frozen weights that wait in host memory

    @classmethod
    def build(
        cls,
        config: DiTConfig,
        start: Checkpoint | None,  # the weights; without them, the network is new
        network: type | None = None,  # a fork's subclass of STDiT3 or Wan
        precision: str = "fp32",
        seed: int | None = None,  # of new weights; without one, `start` must have all
        lora: str | None = None,  # an adapter to train on from
        videos: Iterable[Tensor] = (),  # to which a new patch or pixel autoencoder is fitted
        side: int = 0,  # for `fitted_to_size`
        cpu_group: dist.ProcessGroup | None = None,  # all ranks, of which the first downloads and fits
        previews: bool = False,  # whether this rank will sample, for which a model of two experts needs both
    ) -> "TextToVideo":
        """All parts, on the CPU. The pipeline's config is complete, with the encoders' fingerprints."""
        is_fitted = not start and config.vae.source in FITTED
        with rank_zero_first(cpu_group):
            weights = wan.with_base_weights(start) if start else {}  # first, as encoders may move with it
            text_encoder = _load_text_encoder(config, start, precision)
            loaded_vae = None if is_fitted else autoencoder_for(config.vae, start)
        vae = loaded_vae or on_rank_zero(lambda: _fit_autoencoder(config, videos), cpu_group)
        config = _fit_network(config.fitted_to_size(vae, side), vae, text_encoder, bool(start))

        if lora and start and not start.get("resumed"):
            weights = dit.with_trainable_adapter(start | {"model": weights}, lora)
        rank = config.lora_rank or (adapter_rank(weights) if lora else 0)
        is_frozen = rank or seed is None
        stored, scales = split_scales(base_weights(weights) if is_frozen else merge_lora(weights))
        model = build_network(
            NETWORKS[config.kind][1],
            network,
            config,
            start and start | {"model": stored},
            seed,
            keep_dtype=config.kind == "wan",  # a float32 copy of its 14B would take 57 GB
        )
        if rank:
            added = list_some(sorted(model.state_dict().keys() - weights.keys()), 2) if start else ""
            require(not added, f"LoRA would freeze this network's new weights, {added}: train without it")
            add_lora(model, model.blocks(), rank, weights)

        text = replace(config.text, source=text_encoder.source, fingerprint=text_encoder.fingerprint)
        config = replace(
            config,
            network=network_name(network),
            vae=describe_autoencoder(vae),
            text=replace(text, normalize=text_encoder.normalize),
            lora_rank=rank,
            base=config.base if rank else None,
        )
        vae.requires_grad_(False).eval()
        text_encoder.requires_grad_(False).eval()
        experts = Experts.around(config.expert, model, ()) if config.expert and previews else None
        objective = getattr(config, config.objective)
        return cls(config, model, vae, text_encoder, objective, scales=scales, experts=experts)

    @classmethod
    def load(
        cls,
        start: Checkpoint,  # from presets/dit.py's `read_dit`
        device: torch.device,
        precision: str = "fp32",
        network: type | None = None,
        vae: str | None = None,  # these two replace the model's own encoders
        text_encoder: str | None = None,
        lora: Adapters = (),  # to apply, each with its scale
        other_expert: str | None = None,
        offload: bool = False,
    ) -> "TextToVideo":
        """A trained model, frozen. The text encoder stays on the CPU, and visits the device while it encodes."""
        encoders = {"vae": vae, "text": text_encoder}
        flags = {part: {"source": name, "fingerprint": None} for part, name in encoders.items() if name}
        if other_expert:
            flags["expert"] = {"source": absolute_name(other_expert)}
            wan_experts.check_expert(start, None)
        not_training = {"lora_rank": 0, "rflow": {"t_range": (0, 1000)}}
        config = DiTConfig.of(merge(start["config"], flags, not_training))
        lora, other_lora = sort_adapters(lora, config.expert.name) if config.expert else (lora, ())
        weights = dit.with_adapters(start, lora)
        pipeline = cls.build(config, start | {"model": base_weights(weights)}, network, precision)
        model = pipeline.model
        attach_lora(model, weights)  # merged into bf16 weights, a small change would be rounded away
        model.requires_grad_(False).eval()
        if config.expert:
            with rank_zero_first():
                pipeline.experts = Experts.around(config.expert, model, other_lora)
        freeze(pipeline.vae, pipeline.vae.working_precision(precision), device)
        pipeline.place_network(device, precision, offload)
        return pipeline

    def freeze_submodules(self, names: Iterable[str]) -> None:
        modules = dict(self.model.named_modules())
        parts = list_some((name for name, _ in self.model.named_children()), 12)
        for name in names:
            require(name in modules, f"--set frozen: the model has no {name[:80]}. It has {parts}")
            modules[name].requires_grad_(False)
        require(
            any(param.requires_grad for param in self.model.parameters()),
            "--set frozen: nothing is left to train",
        )

    def to(
        self,
        device: torch.device,
        precision: str,
        encoders: bool,
        offload: bool = False,
        mesh: DeviceMesh | None = None,  # the ranks of --shard
    ) -> None:
        """Move the network to the device for training, with its encoders unless a cache has their outputs."""
        if encoders:
            freeze(self.vae, self.vae.working_precision(precision), device)
            self.text_encoder.to(device)
        if not isinstance(self.model, STDiT3):  # which learns a null caption of its own
            [self.model.empty_caption] = self.text_encoder([""])
        self.place_network(device, precision, offload, mesh)

    def place_network(
        self, device: torch.device, precision: str, offload: bool, mesh: DeviceMesh | None = None
    ) -> None:
        kind, expert = self.config.kind, self.config.expert
        message = "--shard is for STDiT and Wan, which run each block once in a pass"
        require(mesh is None or kind != "next_frame", message)
        self.hosts = place(self.model, device, precision, offload, self.scales, kind == "wan", mesh)
        if self.experts and expert:
            streams = offload or mesh is not None  # only rank 0 has the other expert, so it is not sharded
            self.hosts = self.experts.place_other(expert.name, self.hosts, device, precision, streams)

    def network_at(self, timestep: float) -> Network:
        return self.experts.networks[self.experts.take_turn(timestep)] if self.experts else self.model

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def metadata(self) -> Checkpoint:
        """What model.pt holds besides the network's weights."""
        return {"task": "dit", "config": plain(self.config)} | embedded_weights(self.vae)

    def fingerprints(self) -> dict[str, str | None]:
        """Hashes of all the weights that a sample depends on."""
        hashes = {"fingerprint": fingerprint(self.model.state_dict())}
        for network in self.experts.networks.values() if self.experts else ():
            if network is not self.model:
                hashes["other_expert_fingerprint"] = fingerprint(network.state_dict())
        vae, text = self.config.vae, self.config.text
        return hashes | {"vae_fingerprint": vae.fingerprint, "text_fingerprint": text.fingerprint}

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        """Pixels (B, 3, T, H, W) -> scaled latents, sampled from the VAE's posterior."""
        return self.vae.sample(self.vae.encode(video, rng), rng)

    def encode_batch(self, batch: dict[str, Any], rng: BatchRNG) -> tuple[Tensor, Tensor, Tensor | None]:
        """A batch's latents (B, C, T, H, W), text features (B, L, D) and mask of real tokens (B, L) or None."""
        device = rng.device
        if "video" in batch:
            moments = encode_video(self.vae, to_video(batch["video"], device), rng, self.group)
            features = encode_text(self.text_encoder, batch["text"], device, self.group)
        else:  # --cache has run both encoders already
            moments = to_device(batch["moments"], device)
            features = batch["features"]
        text, text_mask = batch_features(features, self.text_encoder.max_length, device)
        return self.vae.sample(moments, rng), text, text_mask

    def encode_conditions(self, batch: dict[str, Any], rng: BatchRNG) -> dict[str, Any]:
        """The network's further keywords: "action_slots" with --use-actions, and "image" if it takes one."""
        if not self.config.takes_image:
            return self.encode_actions(batch)
        if "video" in batch:
            clip = first_frame_clip(to_video(batch["video"][:, :, :1], rng.device), batch["video"].shape[2])
            moments = encode_video(self.vae, clip, rng, self.group)
        else:
            moments = to_device(batch["image_moments"], rng.device)
        return {"image": image_channels(self.vae.sample(moments, rng))}

    def encode_actions(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The network's keyword for a batch's "actions" and "frames", if it takes actions."""
        if not self.config.actions:
            return {}
        frames = np.asarray(batch["frames"])
        slots = self.config.actions.slots(batch["actions"], frames, self.vae.last_frames(frames.shape[1]))
        return {"action_slots": to_device(slots, self.device)}

    def count_work(self, batch: dict[str, Any]) -> dict[str, int]:
        """A training batch's tokens, and FLOPs unless a fork changed the network. Recomputation does not count."""
        model, encoder = self.config.model, self.text_encoder
        latent_size = self.vae.latent_shape(*batch["spec"].shape)[1:]
        text_length = min(max(map(encoder.count_tokens, batch["text"])), encoder.max_length)
        tokens = math.prod(model.tokens(latent_size))
        flops = 3 * model.flops(latent_size, text_length)  # a backward pass costs two forward passes
        work = {"tokens": tokens} if self.config.network else {"tokens": tokens, "flops": flops}
        return {name: len(batch["text"]) * amount for name, amount in work.items()}

    def predictor(self, sampling: Sampling, *inputs: Any, **extra: Any) -> Predict:
        """`inputs` are those of `guided_predictor`, after the network."""
        predictor = guided_predictor if sampling.is_guided else unguided_predictor
        if not self.experts:
            return predictor(self.model, *inputs, **extra)
        return self.experts.predictor(
            lambda network: predictor(network, *inputs, **extra), *sampling.guidances
        )

    def denoise(
        self, predict: Predict, z: Tensor, sampling: Sampling, edit: Tensor | None, rng: BatchRNG
    ) -> Tensor:
        objective, shape = self.objective, (sampling.frames, *sampling.size)
        if isinstance(objective, RectifiedFlow):
            objective = replace(objective, shift=sampling.shift or objective.shift)
            if sampling.sampler in MULTISTEP_SAMPLERS:
                solve = MULTISTEP_SAMPLERS[sampling.sampler]
                return solve(objective, predict, z, shape, sampling.steps, sampling.guidance, edit)
        elif sampling.sampler or sampling.shift:
            raise InputError(
                "--sampler and --shift are for rectified flow, and this model was trained with DDPM"
            )
        return objective.sample(predict, z, shape, sampling.steps, sampling.guidance, edit, rng)

    def paste_references(
        self,
        z: Tensor,
        conditions: list[Condition],
        loop: int,
        positions: range,
        seed: int,
        sampling: Sampling,
    ) -> Tensor | None:
        """Replace frames of the noise z by this loop's references. Returns the edit ratios (B, T), if any are."""
        align = sampling.align or self.vae.latent_frames(self.vae.chunk_frames)
        edit = None
        for index, (references, pastes) in enumerate(conditions):
            for paste in (paste for paste in pastes if paste.loop == loop):
                rng = BatchRNG(seed, "reference", paste.reference, [positions[index]], self.device)
                video = references[paste.reference]
                length = video.shape[2] - (video.shape[2] - 1) % self.vae.grid.frames  # which the VAE takes
                edit = z.new_ones(len(z), z.shape[2]) if edit is None else edit
                paste_into(z[index], edit[index], self.encode(video[:, :, :length], rng)[0], paste, align)
        return edit

    @torch.no_grad()
    def generate(
        self,
        prompts: list[str],
        positions: range,
        seed: int,
        sampling: Sampling,
        conditions: list[Condition] | None = None,
        **extra: Tensor,
    ) -> Iterator[np.ndarray]:
        """Yield each loop's new frames as uint8 (B, T, H, W, 3).

        `positions` numbers the prompts. A clip depends on the seed and its position, not on the batch.
        `extra` goes to the network: further conditions (B, ...) that a forked one takes.
        """
        device = self.device
        shape = (sampling.frames, *sampling.size)
        frame_rate = STILL_FPS if sampling.frames == 1 else sampling.fps
        fps = torch.full((len(prompts),), frame_rate, device=device)
        overlap = loop_overlap_frames(self.vae, sampling) if sampling.loop > 1 else 0
        if not isinstance(self.model, STDiT3) and sampling.negative_prompt is None:
            sampling = replace(sampling, negative_prompt="")  # which is the other networks' null caption
        tail = None  # the last `overlap` pixel frames of the previous loop
        for loop in range(sampling.loop):
            rng = BatchRNG(seed, "sample", loop, positions, device)
            z = rng.normal(*self.vae.latent_shape(*shape))  # (B, C, T, H, W)

            edit = None
            if self.config.takes_image:
                require(overlap <= 1, NEEDS_IMAGE)
                clip = first_frame_clip(given_images(conditions) if tail is None else tail, sampling.frames)
                extra["image"] = image_channels(self.encode(clip, rng))
            else:
                edit = self.paste_references(z, conditions or [], loop, positions, seed, sampling)
                if tail is not None:
                    tail_latents = self.encode(tail, rng)
                    z[:, :, : tail_latents.shape[2]] = tail_latents
                    edit = z.new_ones(len(z), z.shape[2]) if edit is None else edit
                    edit[:, : tail_latents.shape[2]] = 0

            captions = [sampling.caption(prompt, loop) for prompt in prompts]
            if sampling.is_guided and sampling.negative_prompt is not None:
                captions += [sampling.negative_prompt] * len(prompts)
            with moved_to(self.text_encoder, device):  # a large one may wait on the CPU between batches
                features = self.text_encoder(captions)
            y, y_mask = batch_features(features, self.text_encoder.max_length, device)

            predict = self.predictor(sampling, y, y_mask, fps, sampling.size, self.group, **extra)
            with one_turn(self.hosts), reuse_outputs(caption_layers(self.model)):
                z = self.denoise(predict, z, sampling, edit, rng)
            video = self.vae.decode(z, sampling.frames)  # (B, 3, frames, height, width)
            yield to_frames(video if loop == 0 else video[:, :, overlap:])
            tail = video[:, :, sampling.frames - overlap :]

    def previews(
        self, prompts: list[str], seed: int, batch_size: int, loop_syntax: bool
    ) -> list[np.ndarray]:
        """The first loop's clip for each prompt, as uint8 (T, H, W, 3), made by this rank alone.

        The data's captions are only text. Set `loop_syntax` for prompts that a user wrote.
        """
        sampling = replace(self.config.sampling, loop_syntax=loop_syntax)
        alone = replace(self, group=None)
        clips: list[np.ndarray] = []
        with moved_to(self.vae, self.device):  # --cache keeps it on the CPU
            for start in range(0, len(prompts), batch_size):
                batch = prompts[start : start + batch_size]
                clips.extend(next(alone.generate(batch, range(start, start + len(batch)), seed, sampling)))
        return clips


def loop_overlap_frames(vae: Autoencoder, sampling: Sampling) -> int:
    """The pixel frames that a loop shares with the one before.

    The default is one chunk of the VAE, or a quarter of the clip if the VAE has no chunks.
    """
    chunk = vae.chunk_frames
    chunk_latents = vae.latent_frames(chunk)
    clip_latents = vae.latent_frames(sampling.frames)
    default = chunk_latents if chunk > 1 else max(1, clip_latents // 4)
    overlap = sampling.condition_frame_length or default  # in latent frames
    if sampling.frames % chunk or overlap % chunk_latents or overlap >= clip_latents:
        raise InputError(
            f"--loop needs --frames to be a multiple of {chunk}, and --condition-frame-length ({overlap}) "
            f"to be a multiple of {chunk_latents} below the clip's {clip_latents} latent frames"
        )
    return vae.last_frames(sampling.frames)[overlap - 1] + 1
