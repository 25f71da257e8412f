"""The config of a text-to-video model, which model.pt stores and --set changes, with its sampling settings."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from models.actions import ActionConfig
from models.diffusion import IDDPM, RectifiedFlow
from models.experts import ExpertConfig
from models.next_frame import NextFrame, NextFrameConfig
from models.presets import dit, wan_experts
from models.presets.vae import KINDS
from models.presets.wan_encoders import UMT5Encoder
from models.prompts import append_scores, clean_caption, prompt_for_loop
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import (
    Amount,
    Config,
    Count,
    Factor,
    Frames,
    Layer,
    ModelConfig,
    Positive,
    SamplingSteps,
    Size,
    plain,
)
from models.runtime.console import print0, require
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import T5Encoder, TextConfig, TextEncoder, WordEncoder
from models.vae.base import Autoencoder, Grid, VAEConfig
from models.vae.pixel import PixelConfig
from models.wan import Wan, WanConfig

NETWORKS: dict[str, tuple[type[Config], type]] = {
    "stdit": (STDiTConfig, STDiT3),
    "wan": (WanConfig, Wan),
    "next_frame": (NextFrameConfig, NextFrame),
}


@dataclass(frozen=True)
class Sampling(Config):
    """A model stores these as its defaults. Training sets the first three from its data."""

    size: Size = (32, 32)
    frames: Frames = 8
    fps: Factor = 24.0
    steps: SamplingSteps = 30
    guidance: Amount = 4.0  # the classifier-free guidance scale
    low_noise_guidance: Amount | None = None  # replaces it for the second of two experts
    negative_prompt: str | None = None  # replaces the null caption in the unconditional branch
    aes: Amount | None = None  # the aesthetic score to append to the prompt
    flow: Amount | None = None  # the motion score to append
    camera_motion: str | None = None
    clean: bool = False  # apply clean_caption twice, as Open-Sora does
    loop: Positive = 1  # the number of clips, each of which continues the one before
    condition_frame_length: Positive | None = None  # the latent frames that consecutive loops share
    align: Positive | None = None  # pastes start at multiples of this; by default, at the VAE's chunks
    loop_syntax: bool = True  # whether "|0|a cat|2|a dog" changes the prompt between loops, or is only text
    sampler: Literal["euler", "adams", "unipc"] | None = None  # for rectified flow, whose default is euler
    shift: Factor | None = None  # replaces the objective's timestep shift

    @property
    def guidances(self) -> tuple[float, float]:
        """The scales at high noise and at low noise."""
        return self.guidance, self.guidance if self.low_noise_guidance is None else self.low_noise_guidance

    @property
    def is_guided(self) -> bool:
        return self.guidances != (1, 1)

    def caption(self, prompt: str, loop: int) -> str:
        text = prompt_for_loop(prompt, loop) if self.loop_syntax else prompt
        text = append_scores(text, self.aes, self.flow, self.camera_motion)
        return clean_caption(clean_caption(text)) if self.clean else text


@dataclass(frozen=True, kw_only=True)
class DiTConfig(ModelConfig):
    model: STDiTConfig | WanConfig | NextFrameConfig
    vae: VAEConfig
    text: TextConfig
    objective: Literal["rflow", "iddpm"] = "rflow"  # which of the next two is used
    rflow: RectifiedFlow = RectifiedFlow()
    iddpm: IDDPM = IDDPM()
    pixel: PixelConfig = PixelConfig()  # with --vae pixel
    sampling: Sampling = Sampling()
    actions: ActionConfig | None = None  # with --use-actions
    expert: ExpertConfig | None = None  # for Wan 2.2's A14B models
    by_size: tuple[str, ...] = ()  # the keys that `fitted_to_size` has yet to decide
    frame_masks: bool = False  # the model has learned to follow conditioning frames
    built_in: bool = False  # it trains on the built-in shapes, whose samples can be scored
    lora_rank: Count = 0
    lora_prefix: str = ""  # starts the keys of lora.safetensors
    base: dict[str, str] | None = None  # released weights' source and fingerprint: LoRA does not copy them

    fixed_by_weights = ("model", "pixel")
    free_of_weights = ("model.class_dropout_prob", "model.input_sq_size", "model.model_max_length")

    def __post_init__(self) -> None:
        require(self.kind in NETWORKS, "this model's network is unknown here: upgrade nanoreel")
        self.convert_field("model", NETWORKS[self.kind][0])
        super().__post_init__()
        require(
            self.kind == "stdit" or self.objective == "rflow",
            "--objective iddpm is for STDiT: this network uses rectified flow",
        )

    @property
    def kind(self) -> str:
        return dit.network_kind({"model": plain(self.model)})

    @property
    def takes_text_alone(self) -> bool:
        """Otherwise a sample needs a first frame."""
        return not (self.actions or self.kind == "next_frame" or self.takes_image)

    @property
    def takes_image(self) -> bool:
        """Whether the first frame is an input of its own, as in wan_image.py, and not a conditioning frame."""
        return isinstance(self.model, WanConfig) and self.model.image_channels > 0

    def deciders(self) -> dict[str, str]:
        deciders = super().deciders() | {
            **dict.fromkeys(("vae", "model.in_channels"), "--vae"),
            **dict.fromkeys(("text.source", "text.fingerprint"), "--text-encoder"),
            **dict.fromkeys(("model.network", "text.kind", "by_size"), "--preset"),
            **dict.fromkeys(("sampling.size", "sampling.frames", "sampling.fps", "built_in"), "the data"),
            **dict.fromkeys(("sampling.loop", "sampling.loop_syntax"), "sample.py"),
            **dict.fromkeys(
                ("objective", "iddpm" if self.objective == "rflow" else "rflow"), "--objective"
            ),
            **dict.fromkeys(("lora_rank", "base"), "--lora-rank"),
            **dict.fromkeys(("actions", "model.action_size"), "--use-actions"),
            "frame_masks": "--masks",
            "expert": "--expert",
            "text.normalize" if self.text.source == "words" else "model.caption_channels": "--text-encoder",
        }
        return deciders if "pixel" in (self.vae.source, self.vae.kind) else deciders | {"pixel": "--vae"}

    @classmethod
    def merged(
        cls,
        preset: Layer,
        start: Checkpoint | None,
        flags: Layer,
        assignments: dict[str, str],
        network: type | None = None,
    ) -> "DiTConfig":
        if "expert" in flags:
            wan_experts.check_expert(start, flags["expert"].get("name"))
        objective = (start["config"] if start else preset).get("objective", "rflow")
        chosen = flags.get("objective", objective)
        if chosen != objective:  # its settings are the preset's, and DDPM takes longer
            steps = 100 if chosen == "iddpm" else preset["sampling"]["steps"]
            flags = flags | {chosen: preset.get(chosen, {}), "sampling": {"steps": steps}}
        config = super().merged(preset, start, flags, assignments, network)
        if flags.get("frame_masks"):
            config.check_frame_masks("--masks")
        return replace(config, by_size=tuple(key for key in config.by_size if key not in assignments))

    @property
    def grid(self) -> Grid:
        grid = KINDS[self.vae.kind].grid if self.vae.kind else Grid()
        return replace(grid, stills=not self.takes_image)

    def sampling_with(self, settings: Layer) -> Sampling:
        """The model's defaults with these changes, at a shape that it takes."""
        message = "--low-noise-guidance is for a model of two experts"
        require(self.expert or settings.get("low_noise_guidance") is None, message)
        if "guidance" in settings:  # which alone is for both experts
            settings = {"low_noise_guidance": None} | settings
        sampling = Sampling.of(plain(self.sampling) | settings)
        self.grid.check_frames(sampling.frames)
        self.grid.check_size(sampling.size)
        if sampling.loop > 1 and not self.frame_masks:
            self.check_frame_masks("--loop")
        return sampling

    def check_frame_masks(self, flags: str) -> None:
        if isinstance(self.model, WanConfig):
            require(
                self.model.frame_timesteps,
                f"{flags}: this Wan takes no conditioning frames, but TI2V-5B does",
            )
        message = f"{flags}: conditioning frames need a model.patch_size of one frame, as in 1,2,2"
        require(self.model.patch_size[0] == 1, message)

    def fitted_to_size(self, vae: Autoencoder, side: int) -> "DiTConfig":
        """Decide the keys of `by_size`. `side` is the shortest side of any bucket, in pixels.

        A patch is a quarter of that side, rounded to a multiple of 4 from 4 to 32, and the network sees it as
        4 x 4 means. The more values a patch has, the more noise it takes to hide it, so the shift grows with them.
        Its constants were found by experiment (docs/pixel.md). Stored weights keep what was decided for them.
        NextFrame has patches of half that side, and nothing else to decide.
        """
        if not self.by_size:
            return self
        settings = plain(self)
        model, rflow = settings["model"], settings["rflow"]
        if "model.patch_size" in self.by_size:
            unit = 2 if self.kind == "next_frame" else 4
            patch = unit * min(max(round(side / vae.stride / 16), 1), 8)
            model["patch_size"] = (1, patch, patch)
        pt, ph, pw = model["patch_size"]
        if "model.input_pool" in self.by_size:
            model["input_pool"] = math.gcd(ph, pw) // 4 if ph % 4 == pw % 4 == 0 else 1
        if "rflow.shift" in self.by_size:
            rflow["shift"] = round(3.3 * (vae.channels * pt * ph * pw / 384) ** 0.75, 1) or 0.1
        pool = f" model.input_pool={model['input_pool']}" if "input_pool" in model else ""
        print0(
            f"for a side of {side} pixels: model.patch_size={pt},{ph},{pw}{pool} rflow.shift={rflow['shift']}"
        )
        return DiTConfig(**settings | {"by_size": ()})

    def weight_sources(self) -> dict[str, str | None]:
        """The other weights that building this model reads."""
        sources = {"transformer": (self.base or {}).get("source"), "vae": self.vae.source}
        if self.expert and self.expert.source != sources["transformer"]:
            sources["other_expert"] = self.expert.source
        return sources | {"text_encoder": self.text.source}

    def text_encoder(self) -> TextEncoder:
        """It can count tokens, but its weights are not loaded yet."""
        max_length = self.model.model_max_length
        if self.text.source == "words":
            return WordEncoder(self.model.caption_channels, max_length)
        if self.text.kind == "umt5":
            return UMT5Encoder(self.text.source, max_length)
        return T5Encoder(self.text.source, max_length, self.text.normalize)
