"""MAR's autoencoder. A flag outranks what the starting weights bring, and they outrank the preset."""

from models.autoencoder import Autoencoder
from models.checkpoint import Saved
from models.messages import InputError, say
from models.vae_files import autoencoder_of, load_autoencoder
from models.video_vae import VideoAutoencoder


def autoencoder_inside(start: Saved) -> Autoencoder | None:
    """That of a UVA checkpoint, if it is whole."""
    try:
        return load_autoencoder(source) if (source := start["config"]["vae"]["source"]) else None
    except InputError as error:
        say(f"not using the checkpoint's own autoencoder: {error}")
        return None


def choose_autoencoder(flag: str | None, start: Saved | None, fallback: str | None) -> Autoencoder | None:
    """--vae, or that of the starting weights, or the fallback. None asks for a new patch autoencoder."""
    if start and "fingerprint" in start["config"]["vae"]:
        vae = autoencoder_of(start, None if flag == "patch" and "vae" in start else flag)
    elif not flag and start and (inside := autoencoder_inside(start)):
        vae = inside
    elif not (name := flag or fallback):
        raise InputError("these weights bring no whole autoencoder: give --vae, such as MAR's kl16.ckpt")
    elif name == "patch":
        return None
    else:
        try:
            vae = load_autoencoder(name)
        except InputError as error:
            raise InputError(f"--vae {error}") from None
    return vae


def image_stage(vae: Autoencoder) -> Autoencoder:
    """MAR's frames must be coded apart, or the given one would hold something of those to predict."""
    if not isinstance(vae, VideoAutoencoder):
        return vae
    say("of this video autoencoder, only the image stage is used")
    return vae.images
