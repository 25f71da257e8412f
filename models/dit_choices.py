"""A text-to-video model's parts. A flag outranks what the starting weights bring, and they outrank the preset."""

from dataclasses import replace
from typing import Any

from models.autoencoder import Autoencoder
from models.checkpoint import Saved
from models.iddpm import Objective, make_objective
from models.messages import InputError
from models.stdit import STDiTConfig
from models.text import TextEncoder
from models.vae_files import autoencoder_of, load_autoencoder


def choose_autoencoder(flag: str | None, start: Saved | None, preset: dict[str, Any]) -> Autoencoder | None:
    """None asks for a new patch autoencoder, fitted to the data."""
    if start:
        return autoencoder_of(start, None if flag == "patch" and "vae" in start else flag)
    name = flag or preset["vae"]["source"]
    return None if name == "patch" else load_autoencoder(name)


def choose_objective(flag: str | None, start: Saved | None, preset: dict[str, Any]) -> Objective:
    if start and flag in (None, start["config"]["objective"]["kind"]):
        return make_objective(**start["config"]["objective"])
    return make_objective(flag or "rflow", **preset[flag or "rflow"])


def choose_settings(
    start: Saved | None, preset: dict[str, Any], vae: Autoencoder, text_encoder: TextEncoder, objective: Objective
) -> STDiTConfig:
    """A new model takes its widths from the encoders."""
    settings, variance = STDiTConfig(**(start["config"] if start else preset)["model"]), objective.kind == "iddpm"
    if start and variance and not settings.pred_sigma:
        raise InputError("--objective iddpm needs a model that predicts a variance, and these weights do not")
    widths = replace(settings, in_channels=vae.channels, caption_channels=text_encoder.width)
    return settings if start else replace(widths, pred_sigma=settings.pred_sigma or variance)
