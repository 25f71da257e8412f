"""The network of --preset world: a small diffusion transformer from one frame and actions to the next frame.

It has STDiT3's `forward`, for clips whose first frame is given. A frame is not a second set of tokens for
the next one: it joins the noisy frame's channels, and the output says how to change it. Convolutions let patches
pass an edge to their neighbours, wherever in the frame that happens.

Shapes: B batch, C channels, H and W rows and columns of patches, D width.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.actions import ActionEmbedder
from models.layers import ScalarEmbedder, attention, modulate, residual_dtype
from models.runtime.config import Config, Count, Depth, Fraction, Size, Width
from models.runtime.console import require
from models.sequence_parallel import Group, gather_sequence, split_sequence
from models.stdit import MLP

FROM_FIRST_FRAME = "the network of --preset world always starts from a given frame"
ATTENTION_EVERY = 3  # blocks; the others only look at neighbours
HEAD_WIDTH = 32
POSITION_GRID = 8


@dataclass(frozen=True)
class NextFrameConfig(Config):
    network: Literal["next_frame"] = "next_frame"
    in_channels: Width = 3
    patch_size: tuple[Width, Width, Width] = (1, 4, 4)
    hidden_size: Width = 64
    depth: Depth = 6
    caption_channels: Width = 64
    model_max_length: Width = 300
    class_dropout_prob: Fraction = 0.1
    action_size: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        frames, rows, columns = self.patch_size
        is_even_square = frames == 1 and rows == columns and rows % 2 == 0
        require(is_even_square, "model.patch_size must be 1 and twice the same even number, as in 1,4,4")
        require(self.hidden_size % HEAD_WIDTH == 0, f"model.hidden_size must be a multiple of {HEAD_WIDTH}")

    def tokens(self, latents: tuple[int, ...]) -> tuple[int, int]:
        H, W = (math.ceil(side / self.patch_size[1]) for side in latents[1:])
        return max(latents[0] - 1, 1), H * W

    def flops(self, latents: tuple[int, ...], L: int) -> int:
        """Matrix-product FLOPs of one sample's forward pass, without the conditions' embeddings."""
        T, S = self.tokens(latents)
        C, D, area = self.in_channels, self.hidden_size, 4 * self.patch_size[1] ** 2
        blocks = self.depth * 4 * D * D + (self.depth + 1) // ATTENTION_EVERY * (4 * D + 2 * S) * D
        return 2 * T * S * (2 * C * area * D + blocks + 4 * D * (D + (C + 1) * area))


class Block(nn.Module):
    def __init__(self, width: int, attends: bool) -> None:
        super().__init__()
        self.scale_shift_table = nn.Parameter(torch.randn(6, width) / width**0.5)
        self.attends = attends
        if attends:
            self.qkv = nn.Linear(width, 3 * width)
            self.proj = nn.Linear(width, width)
        self.conv = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.mlp = MLP(width, 2 * width, width)

    def forward(self, x: Tensor, m: Tensor) -> Tensor:
        """x is (B, H, W, D), and the adaLN modulation m is (B, 1, 1, 6, D)."""
        shift1, scale1, gate1, shift2, scale2, gate2 = (m + self.scale_shift_table).to(x.dtype).unbind(-2)
        if self.attends:
            qkv = self.qkv(modulate(x, shift1, scale1)).flatten(1, 2).unflatten(-1, (3, -1, HEAD_WIDTH))
            x = torch.addcmul(x, gate1, self.proj(attention(*qkv.unbind(2)).reshape(x.shape)))
        with_neighbours = x + self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return torch.addcmul(x, gate2, self.mlp(modulate(with_neighbours, shift2, scale2)))


def warp(images: Tensor, flow: Tensor) -> Tensor:
    """Resample (B, C, rows, columns) at each pixel plus the flow (B, H, W, 2), which is x and y in pixels."""
    rows, columns = images.shape[2:]
    flow = F.interpolate(flow.permute(0, 3, 1, 2), (rows, columns), mode="bilinear")
    x = (torch.arange(columns, device=flow.device) + 0.5 + flow[:, 0]) / columns
    y = (torch.arange(rows, device=flow.device)[:, None] + 0.5 + flow[:, 1]) / rows
    grid = 2 * torch.stack([x, y], dim=-1) - 1
    # Bilinear sampling would blur the frame a little more at every step of a rollout.
    return F.grid_sample(images, grid, "bicubic", "border", align_corners=False)


def mirror(x: Tensor, views: Tensor) -> Tensor:
    """Flip each sample's last axis if its view is 1 or 3, and the axis before if it is 2 or 3."""
    views = views.view(-1, *[1] * (x.dim() - 1))
    x = torch.where(views % 2 == 1, x.flip(-1), x)
    return torch.where(views >= 2, x.flip(-2), x)


class NextFrame(nn.Module):
    def __init__(self, config: NextFrameConfig) -> None:
        super().__init__()
        self.config = config
        C, D, patch = config.in_channels, config.hidden_size, config.patch_size[1]
        # A token reads and draws twice its patch's side, so no edge falls between two tokens.
        self.x_embedder = nn.Conv2d(2 * C, D, 2 * patch, stride=patch, padding=patch // 2)
        self.position_table = nn.Parameter(torch.randn(1, D, POSITION_GRID, POSITION_GRID) / 5)
        self.t_embedder = ScalarEmbedder(D)
        self.y_embedder = nn.Linear(config.caption_channels, D)
        self.view_table = nn.Parameter(0.3 * torch.randn(4, D))
        self.t_block = nn.Sequential(nn.SiLU(), nn.Linear(D, 6 * D))
        attends = [index % ATTENTION_EVERY == 1 for index in range(config.depth)]
        self.spatial_blocks = nn.ModuleList(Block(D, each) for each in attends)
        self.final_layer = MLP(D, 4 * D, (C + 1) * (2 * patch) ** 2)
        self.flow_layer = nn.Linear(D, 2)
        for param in [*self.final_layer.fc2.parameters(), *self.flow_layer.parameters()]:
            nn.init.zeros_(param)
        if config.action_size:
            self.action_embedder = ActionEmbedder(config.action_size, D)
        self.empty_caption = torch.zeros(1, config.caption_channels, device="cpu")  # as in Wan

    def blocks(self) -> list[nn.Module]:
        return list(self.spatial_blocks)

    def next_frame(self, given: Tensor, noisy: Tensor, cond: Tensor, views: Tensor) -> Tensor:
        """Two frames (B, C, H patch, W patch) and their conditions (B, D) -> the second without its noise."""
        C, patch = given.shape[1], self.config.patch_size[1]
        h = self.x_embedder(torch.cat([noisy, given], dim=1))  # (B, D, H, W)
        positions = F.interpolate(self.position_table, h.shape[2:], mode="bilinear")
        h = h + mirror(positions, views).to(residual_dtype(h))
        h = h.permute(0, 2, 3, 1).contiguous()
        adaln = self.t_block(cond + self.view_table[views]).view(len(h), 1, 1, 6, -1)
        for block in self.spatial_blocks:
            h = block(h, adaln)
        h = F.layer_norm(h, h.shape[-1:])

        # The given frame is moved, partly erased, and drawn over. Overlapping tiles add up.
        moved = warp(given, self.flow_layer(h).float() * patch / 2)
        tiles = self.final_layer(h).flatten(1, 2).mT.float()
        strokes = F.fold(tiles, given.shape[2:], 2 * patch, stride=patch, padding=patch // 2)
        return moved * (1 - strokes[:, C:]) + strokes[:, :C]

    def forward(
        self,
        x: Tensor,  # (B, C, T, rows, columns): the given frame, and then noisy ones
        t: Tensor,
        y: Tensor,
        y_mask: Tensor | None,
        fps: Tensor,
        size: Size,
        x_mask: Tensor | None = None,
        drop: Tensor | None = None,
        group: Group | None = None,
        action_slots: Tensor | None = None,
    ) -> Tensor:
        """The clean frames. Each follows from the network's own last one, as it will in a rollout."""
        B, _, T, rows, columns = x.shape
        require(x_mask is not None, f"{FROM_FIRST_FRAME}: give --image")
        weights = torch.ones_like(y[..., :1]) if y_mask is None else y_mask[..., None]
        caption = (y * weights).sum(1) / weights.sum(1)
        if drop is not None:
            self.empty_caption = self.empty_caption.to(y.device)  # only the first call copies
            caption = torch.where(drop[:, None], self.empty_caption.mean(0), caption)
        cond = (self.t_embedder(t) + self.y_embedder(caption))[:, None].expand(-1, T, -1)  # (B, T, D)
        if action_slots is not None:
            cond = cond + self.action_embedder(action_slots)

        # Each clip is seen in one of four mirrors, so what is learned of a push holds for its mirror images.
        # Positions are mirrored too, and the network is told the view, so no symmetry is assumed of the data.
        views = (64 * t).long() % 4  # a timestep's last digits are as good as a random draw
        patch = self.config.patch_size[1]
        x = mirror(F.pad(x, (0, -columns % patch, 0, -rows % patch)), views)
        noisy = x * (1 - t / 1000).view(B, 1, 1, 1, 1)  # pure noise has nothing to tell

        # Frames are made in turn, so sequence-parallel ranks divide the batch.
        x, noisy, cond, own_views = (
            split_sequence(each[None], group)[0] for each in (x, noisy, cond, views)
        )
        clean = [x[:, :, 0] * (T > 1)]  # a still is drawn on a blank frame
        for index in range(min(1, T - 1), T):
            torch.clear_autocast_cache()  # a checkpointed block must cast its weights as its recomputation will
            clean.append(self.next_frame(clean[-1], noisy[:, :, index], cond[:, index], own_views))
        [clips] = gather_sequence(torch.stack(clean[-T:], dim=2)[None], B, group)
        return mirror(clips, views)[..., :rows, :columns]
