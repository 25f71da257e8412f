"""The flags that several scripts share, each a typed field with its one default."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from data.buckets import Bucket
from data.cli.parser import flag, setting
from data.clips import Source
from data.formats.media import Resize
from data.formats.probe import Stride
from data.formats.rows import Layout
from data.keypoints import Frame
from data.resolutions import FRAME_NAMES
from models.frame_masks import parse_mask_ratios
from models.runtime.config import (
    Amount,
    Config,
    Count,
    Fraction,
    Frames,
    Layer,
    Name,
    Positive,
    Rate,
    SamplingSteps,
    SettingError,
    Size,
    bad_value,
    convert,
    convert_assignments,
    number,
    without_none,
)
from models.runtime.console import print0, require
from models.runtime.pretrained import absolute_name

BASE_HELP = "where the base model of a LoRA run on Wan is now (default: where it was)"
OTHER_EXPERT_HELP = "A14B's second expert: a file, run or checkpoint (default: the run's, else the base's)"


def _convert_length(value: Any) -> int:
    """A number of frames, or one of Open-Sora's names for a length, such as 2s."""
    return FRAME_NAMES.get(str(value).lower()) or convert(Frames, value)


def _convert_encoding(name: str) -> str:
    try:
        "".encode(name)  # unlike a lookup, this refuses codecs that are not for text
    except (LookupError, ValueError):
        raise bad_value(name, "a text encoding, such as cp1252 or gbk") from None
    return codecs.lookup(name).name


def _convert_masks(text: str) -> str:
    text = "" if text.lower() == "none" else text
    parse_mask_ratios(text)
    return text


def _convert_pose_frame(value: Any) -> Frame:
    try:
        return value if value == "deepfashion" else convert(Size, value)
    except SettingError as error:
        raise SettingError(f"{error}, nor deepfashion") from None


PoseFrame = Annotated[Frame, _convert_pose_frame]
Length = Annotated[int, _convert_length]
Encoding = Annotated[str, _convert_encoding]
Workers = Annotated[int, number(int, 0, 256)]


@dataclass(frozen=True)
class Adam(Config):
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    eps: Amount = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        require(max(self.betas) < 1, "adam.betas must be below 1")


# The first line of each class's docstring is its heading in --help.
# fmt: off
@dataclass(frozen=True)
class DeviceArgs(Config):
    """device"""

    device: Literal["cuda", "npu", "cpu"] | None = flag(
        None, "device to run on (default: the first of these that is present)")
    precision: Literal["fp32", "bf16", "fp16"] | None = flag(
        None, "autocast dtype; trained weights stay in float32 (default: bf16 on a GPU that has it, else fp32)",
        "--dtype")


@dataclass(frozen=True)
class OffloadArgs(Config):
    """memory"""

    offload: bool = flag(False, "keep frozen blocks and large activations in host memory, for a smaller GPU")


@dataclass(frozen=True)
class StepArgs(DeviceArgs):
    """the model and its training step"""

    preset: str | None = flag(
        None, "flag defaults and, without --init, the model size "
              "(default: the checkpoint's, else tiny, but pixel for text-to-video on your own data without --vae)")
    set: Annotated[dict[str, str], convert_assignments] = flag(
        {}, "KEY=VALUE for any setting without a flag, such as adam.eps=1e-6; --dry-run lists them")
    init: Name | None = flag(None, "weights to start a new run from: a file, folder, run or hub name")
    seed: Count = flag(0, "seed of every random draw; validation always uses 0")
    grad_accum: Positive = flag(1, "batches accumulated in each optimiser step")
    grad_checkpoint: bool = flag(
        False, "save memory by recomputing activations in the backward pass (default: on for xl and wan)")
    compile: bool = flag(False, "torch.compile each block of the network")
    timeout: Rate = flag(10.0, "minutes that a rank waits for others in a step")
    adam: Adam = setting(Adam())


@dataclass(frozen=True)
class TrainArgs(StepArgs):
    """the run, its optimisation and its output (an interval of 0 means never)"""

    task: ClassVar[str]  # "dit", "mar", "pose" or "vae"
    out: Path | None = flag(
        None, "folder for checkpoints, logs and previews (default: runs/dit for train_dit.py, and so on)")
    resume: Path | None = flag(None, "run folder to continue; with --data, it continues on new data", saved=False)
    flags_from: Path | None = flag(None, "run whose flags and settings are a new run's defaults")
    dry_run: bool = flag(False, "check the data and the model and print the plan, but do not train", saved=False)
    val_data: Path | None = flag(None, "data like --data, for validation only (default: a few files of --data)")
    val_samples: Positive = setting(64)
    hold_out_small: bool = setting(True)  # also hold something out of a dataset of fewer than 50 files
    workers: Workers = flag(0, "data loader processes for each rank")

    steps: Positive = flag(1000, "optimiser steps in all; more continue a finished run", replaces=("epochs",))
    epochs: Positive | None = flag(None, "passes over the data, in place of --steps")
    batch_size: Positive = flag(1, "samples in a batch, on each data-parallel rank")
    lr: Amount = flag(1e-4, "peak learning rate of AdamW")
    warmup_steps: Count = flag(0, "first steps over which the learning rate rises linearly")
    decay_steps: Count = flag(
        0, "final steps over which the learning rate falls linearly to 0; a new run with --steps or --epochs has none")
    weight_decay: Amount = flag(0.0, "weight decay of AdamW")
    grad_clip: Amount = flag(1.0, "largest gradient norm; 0 turns clipping off")
    ema_decay: Fraction = flag(
        0.99, "decay of the EMA weights in model.pt; early steps use step / (step + 9) if that is lower")

    log_every: Count = flag(10, "steps between lines of metrics.jsonl")
    val_every: Count = flag(500, "steps between validations (default: 500, or a tenth of a train_dit.py --init)")
    sample_every: Count = flag(
        1500, "steps between previews (default: the preset's or 1500, or a tenth of a train_dit.py --init)")
    save_every: Count = flag(500, "steps between checkpoints; the last step is always saved")
    keep_every: Count = flag(
        0, "steps between checkpoints that are kept for good; the newest three always stay "
           "(default: 0, or a tenth of a train_dit.py --init with LoRA or a small model)")
    wandb: bool = flag(False, "also log to Weights & Biases")
    profile: bool = flag(False, "write a profiler trace of three early steps to trace.json", saved=False)


@dataclass(frozen=True)
class DataArgs(Config):
    """data"""

    data: Path | None = flag(
        None, "a folder, a manifest or tar shards (default: the built-in moving shapes)", replaces=("mix",))
    size: Size = flag((32, 32), "resolution in pixels, as N or HxW", replaces=("buckets", "both_orientations"))
    encoding: Encoding | None = flag(None, "encoding of text files that are not Unicode, such as cp1252 or gbk")


@dataclass(frozen=True)
class ClipArgs(DataArgs):
    """how clips are read"""

    root: Path | None = flag(None, "folder that a manifest's paths start from (default: the manifest's)")
    caption_column: str | None = flag(None, "manifest column that holds the captions (default: found by its name)")
    frame_folders: bool = flag(False, "read each folder of numbered images as one clip")
    camera: str | None = flag(None, "which video of a LeRobot dataset to read (default: its only one)")
    frames: Length = flag(8, "frames in each sample", replaces=("buckets",))
    frame_interval: Length = flag(1, "use every n-th frame of a clip", replaces=("fps",))
    fps: Rate | None = flag(
        None, "resample clips to this frame rate, in place of --frame-interval (default: Wan's own, else none)",
        replaces=("frame_interval",))
    antialias: bool = flag(True, "shrink frames with antialiasing, which Open-Sora does not")

    def source(self, buckets: list[Bucket], captions: bool = True) -> Source:
        """Without `captions`, a file's caption is never a reason to stop."""
        if self.fps and self.frame_interval > 1:
            print0("--fps is given, so --frame-interval has no effect")
        layout = Layout(self.root, self.frame_folders, self.caption_column, self.encoding, captions, self.camera)
        return Source(self.data, buckets, layout, Stride(self.frame_interval, self.fps), Resize(self.antialias))


@dataclass(frozen=True)
class CacheArgs(Config):
    """cache"""

    cache: Path | None = flag(None, "folder in which to store the encoders' outputs, so that they run once")
    cache_windows: Positive | None = flag(
        None, "windows that --cache stores of each clip (default: enough to cover it, and each is a sample)")

    @property
    def by_window(self) -> bool:
        return bool(self.cache and not self.cache_windows)


@dataclass(frozen=True)
class TextToVideoArgs(OffloadArgs):
    """the text-to-video model"""

    vae: Name | None = flag(
        None, "autoencoder: a file, folder, run or hub name, patch (fitted to the data by PCA) or pixel (none) "
              "(default: the checkpoint's, else the preset's; tiny: patch)")
    text_encoder: Name | None = flag(
        None, "text encoder: a T5's hub name or folder, or words, which needs no download "
              "(default: the checkpoint's, else words, but T5-XXL for xl and UMT5 for wan)")
    objective: Literal["rflow", "iddpm"] | None = flag(
        None, "rectified flow, or DDPM with a learned variance (default: the checkpoint's, else rflow)")
    masks: Annotated[str, _convert_masks] = flag(
        "", "how often each kind of conditioning frames is left clean, as in image_head=0.2,random=0.05; "
            "see docs/sampling.md (default: Open-Sora's ratios for xl, image_head=0.5 for wan-5b, else none)")
    base: Name | None = flag(None, BASE_HELP, saved=False)
    expert: Literal["high", "low"] | None = flag(
        None, "which expert of Wan 2.2's A14B to train: that of high or of low noise (default: the one a file names)")
    other_expert: Name | None = flag(None, OTHER_EXPERT_HELP)
    lora_rank: Count = flag(0, "freeze the weights of --init and train LoRA adapters of this rank; 0 trains all")
    keep_attention: bool | None = flag(
        None, "when checkpointing, keep the output of long attention, which is faster and takes more memory "
              "(default: on, except with --shard and no --offload)")
    sp_size: Positive = flag(1, "sequence parallelism: the number of ranks that split each clip's tokens")
    both_orientations: bool = setting(False)  # portrait clips train at --size turned upright, or the reverse
    frozen: tuple[str, ...] = setting(())  # submodules of the network that are not trained
    muon: Amount = setting(0.0)  # Muon trains the matrices at this multiple of --lr; 0 leaves them to AdamW

    def keeps_attention(self, shard: bool = False) -> bool:
        return (self.offload or not shard) if self.keep_attention is None else self.keep_attention

    def default_preset(self, own_data: bool) -> str:
        """tiny's patch autoencoder suits the built-in shapes, but would draw footage as blocks of colour."""
        return "pixel" if own_data and not self.vae else "tiny"

    def config_layer(self) -> Layer:
        """What these flags change in the model's config. An encoder that a flag names has no known hash yet."""
        layer: Layer = {"lora_rank": self.lora_rank}
        if self.vae:
            layer["vae"] = {"source": self.vae, "fingerprint": None}
        if self.text_encoder:
            layer["text"] = {"source": self.text_encoder, "fingerprint": None}
        if self.expert or self.other_expert:
            source = self.other_expert and absolute_name(self.other_expert)
            layer["expert"] = without_none({"name": self.expert, "source": source})
        if self.objective:
            layer["objective"] = self.objective
        if parse_mask_ratios(self.masks):
            layer["frame_masks"] = True
        return layer


@dataclass(frozen=True)
class LoadArgs(OffloadArgs, DeviceArgs):
    """the trained model"""

    ckpt: Name | None = flag(
        None, "model to sample: a run folder, a checkpoint in it, a model.pt or released weights", "--ckpt-path")
    network: str | None = flag(None, "a fork's network class, as mine:Mine or path/mine.py:Mine; it is imported")
    base: Name | None = flag(None, BASE_HELP)
    expert: Literal["high", "low"] | None = flag(
        None, "which expert of Wan 2.2's A14B a lone --ckpt file is (default: the one that its name gives)")
    other_expert: Name | None = flag(None, OTHER_EXPERT_HELP)
    vae: Name | None = flag(None, "autoencoder: a file, folder, run or hub name (default: the checkpoint's)")
    text_encoder: Name | None = flag(
        None, "text encoder: a T5's hub name or folder, or words (default: the checkpoint's)")
    seed: Count = flag(0, "seed of the noise, which also depends on a sample's index")
    steps: SamplingSteps | None = flag(None, "denoising steps (default: the checkpoint's)", "--num-sampling-steps")
    guidance: Amount | None = flag(
        None, "classifier-free guidance scale; 1 turns guidance off (default: the checkpoint's)", "--cfg-scale")

    def load_options(self) -> Layer:
        """The keywords of `TextToVideo.load` that these flags give as they are."""
        return {name: getattr(self, name) for name in ("vae", "text_encoder", "other_expert", "offload")}


@dataclass(frozen=True)
class VAELossArgs(Config):
    """loss"""

    kl_weight: Amount = flag(1e-6, "weight of the KL term, if the model has one")
    lpips: tuple[Path, ...] = flag(
        (), "weights for the perceptual loss: the files of VGG16 and of the LPIPS heads, or their folder")
    perceptual_weight: Amount = flag(0.1, "weight of the --lpips term")
# fmt: on


def trained_shape(start: Layer | None, *names: str) -> Layer:
    """The values of --size or --frames at which these weights were trained, if they say."""
    sampling = start["config"]["sampling"] if start else {}
    return {name: sampling[name] for name in names if sampling.get(name)}
