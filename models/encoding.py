"""A batch through the frozen encoders. The ranks of a sequence-parallel group each take a share of the work."""

import torch
from torch import Tensor

from models.autoencoder import Autoencoder
from models.devices import send
from models.draws import Draws
from models.exchange import Group, add_up
from models.text import TextEncoder, pad_features


def encode_video(vae: Autoencoder, video: Tensor, draws: Draws, group: Group | None) -> Tensor:
    """The moments. Each piece of each clip has draws of its own, so it does not matter which rank takes it."""
    ranks, rank = (group.size(), group.rank()) if group else (1, 0)
    pieces, moments = video.split(vae.pieces(video.shape[2], ranks), dim=2), []
    for index, piece in enumerate(pieces):
        whole = piece.new_zeros(len(video), *vae.moments_shape(*piece.shape[2:]))
        first, jobs = index * len(video), len(pieces) * len(video)  # a job is one piece of one clip
        rows = [row for row in range(len(video)) if (first + row) * ranks // jobs == rank]
        if rows:
            own = slice(rows[0], rows[-1] + 1)
            whole[own] = vae.encode(piece[own], draws.part(f"piece {index}", own))
        moments.append(whole)
    return add_up(torch.cat(moments, dim=2), group) if group else torch.cat(moments, dim=2)


def encode_text(encoder: TextEncoder, captions: list[str], device: torch.device, group: Group | None) -> list[Tensor]:
    """Each caption's features (length, width)."""
    if group is None:
        return encoder(captions)
    lengths = [min(encoder.count_tokens(caption), encoder.max_length) for caption in captions]
    features = torch.zeros(len(captions), max(lengths), encoder.width, device=device)
    if own := captions[group.rank() :: group.size()]:
        share = send(pad_features(encoder(own))[0], device)
        features[group.rank() :: group.size(), : share.shape[1]] = share
    return [row[:length] for row, length in zip(add_up(features, group), lengths, strict=True)]
