"""Wan 2.2's A14B models are two networks: one expert for the timesteps of high noise, and one for the rest.

A pipeline's `model` is one of them, which a run may train. Sampling needs the other too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from models.diffusion import Predict
from models.lora import attach_lora
from models.offload import HostWeights, place
from models.presets import dit
from models.presets.wan_experts import OTHER, expert_in_name
from models.runtime.adapters import base_weights, find_adapter
from models.runtime.config import Amount, Config
from models.runtime.console import print0, require
from models.runtime.fp8 import split_scales
from models.runtime.pretrained import exists
from models.runtime.weights import build_with_weights
from models.wan import Wan, WanConfig

Adapters = Iterable[tuple[str, float]]  # names and scales


@dataclass(frozen=True)
class ExpertConfig(Config):
    name: Literal["high", "low"]  # which one these weights are
    boundary: Amount  # the lowest timestep of the high-noise expert
    source: str | None = None  # of the other expert


def sort_adapters(lora: Adapters, own: str) -> tuple[Adapters, Adapters]:
    """Those for the expert `own`, and those for the other, by "high=FILE", else by a header, else by a name."""
    by_expert: dict[str, list[tuple[str, float]]] = {"high": [], "low": []}
    for name, scale in lora:
        expert, _, file = name.partition("=")
        if expert not in by_expert or not file:
            file = name
            named = expert_in_name(find_adapter(Path(name)) or Path(name))
            expert = dit.adapter_content(name)[1].get("expert") or named or ""
        require(
            expert in by_expert,
            f"--lora {name} names no expert: give it as high={name}, as low={name}, or as both",
        )
        by_expert[expert].append((file, scale))
    return by_expert[own], by_expert[OTHER[own]]


@dataclass
class Experts:
    """Both networks, by "high" and "low"."""

    boundary: float
    networks: dict[str, Any]
    scales: dict[str, float]  # of the other expert's fp8 matrices
    hosts: dict[str, list[HostWeights]] = field(default_factory=dict)

    @classmethod
    def around(cls, config: ExpertConfig, model: Any, lora: Adapters) -> "Experts":
        """Join the other expert, frozen and with these adapters, to `model`."""
        name, source = OTHER[config.name], str(config.source)
        require(
            config.source and exists(source),
            f"sampling and previews need the {name}-noise expert too: give it as --other-expert. "
            "A run can do without it, with --sample-every 0",
        )
        start = dit.read_dit(source, expert=name)
        print0(f"the {name}-noise expert is that of {source}; --other-expert changes it")
        network_config = WanConfig.of(start["config"]["model"])
        channels = [(each.in_channels, each.image_channels) for each in (network_config, model.config)]
        require(channels[0] == channels[1], f"{source} is an expert of another model: give --other-expert")
        weights = dit.with_adapters(start, lora)
        stored, scales = split_scales(base_weights(weights))
        network: Any = type(model) if start["config"].get("network") else Wan
        construct = partial(network, network_config, **start["config"].get("fork", {}))
        other = build_with_weights(construct, stored, source, keep_dtype=True)
        attach_lora(other, weights)
        networks = {config.name: model, name: other.requires_grad_(False).eval()}
        return cls(config.boundary, networks, scales)

    def take_turn(self, timestep: float) -> str:
        """The expert for this timestep. The other's blocks leave the device."""
        name = "high" if timestep >= self.boundary else "low"
        for host in self.hosts[OTHER[name]]:
            host.release()
        return name

    def place_other(
        self, own: str, own_hosts: list[HostWeights], device: torch.device, precision: str, offload: bool
    ) -> list[HostWeights]:
        """Move the other expert to the device, where the pipeline's own is. Returns the hosts of both."""
        name = OTHER[own]
        hosts = place(self.networks[name], device, precision, offload, self.scales, takes_turns=True)
        self.hosts = {own: own_hosts, name: hosts}
        return own_hosts + hosts

    def predictor(self, predictor: Callable[[Any], Predict], high: float, low: float) -> Predict:
        """For any timestep. Each expert has its own guidance scale, so the output is guided already."""
        predicts = {name: predictor(network) for name, network in self.networks.items()}

        def predict(z: Tensor, t: Tensor, x_mask: Tensor | None) -> tuple[Tensor, Tensor]:
            name = self.take_turn(t[0].item())
            cond, uncond = predicts[name](z, t, x_mask)
            guided = torch.lerp(uncond, cond, high if name == "high" else low)
            return guided, guided

        return predict
