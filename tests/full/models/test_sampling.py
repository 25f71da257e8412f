"""Sampling with compiled blocks. The samplers' maths is in the smoke tier."""

import torch

from models.conditioning import caption_layers, guided_predictor
from models.layers import compile_block, reuse_outputs
from models.stdit import STDiT3, STDiTConfig

SIZES = dict(in_channels=3, hidden_size=24, depth=2, num_heads=2, caption_channels=8)
SHAPE = (3, 4, 4)


def test_reusing_captions_does_not_compile_again_for_each_preview(monkeypatch):
    graphs, compile, counts = [], torch.compile, []
    options = dict(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda *inputs, **given: compile(*inputs, **given, **options))
    model, one = STDiT3(STDiTConfig(**SIZES)).requires_grad_(False), torch.ones(1)
    compile_block(model.temporal_blocks[0], dynamic=True)
    for _ in range(3):
        with reuse_outputs(caption_layers(model)):
            guided_predictor(model, torch.randn(1, 5, 8), None, one, (32, 32))(torch.randn(1, 3, *SHAPE), one, None)
        counts.append(len(graphs))
    assert counts == [1, 1, 1]
