"""The frozen encoders of a run: how model.pt names them, and how they come back from it."""

from dataclasses import asdict
from typing import Any

from models.autoencoder import Autoencoder
from models.checkpoint import Saved
from models.patch_vae import PatchAutoencoder, PatchConfig
from models.weights import build, fingerprint


def describe_autoencoder(vae: Autoencoder) -> dict[str, Any]:
    return {"kind": vae.kind, "settings": asdict(vae.config), "fingerprint": fingerprint(vae.state_dict())}


def restore_autoencoder(saved: Saved) -> Autoencoder:
    """The autoencoder that a saved model was trained with."""
    settings = saved["config"]["vae"]["settings"]
    return build(lambda: PatchAutoencoder(PatchConfig(**settings)), saved["vae"], "the saved autoencoder")
