"""Wan beside diffusers with PEFT, on one small model: in bf16 if the processor has units for it, else in float32."""

import torch
import torch.nn.functional as F

from models.conditioning import guided_predictor
from models.diffusion import RectifiedFlow, unipc
from models.layers import tune_blocks
from models.lora import add_lora
from models.runtime.distributed import autocast, cast_frozen, freeze, keep_freed_memory
from tests.bench.measure import race, saved_bytes
from tests.bench.steps import CPU, wan_workload

RANK = 32
PRECISION = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
DTYPE = torch.bfloat16 if PRECISION == "bf16" else torch.float32
X, Y = torch.randn(1, 16, 5, 40, 40), torch.randn(2, 60, 512)  # 2,000 tokens; a caption and a negative prompt
PADDED = F.pad(Y, (0, 0, 0, 452)).to(DTYPE)


def both_models():
    import diffusers

    keep_freed_memory()
    ours, _ = wan_workload()
    sizes = {"num_attention_heads": 3, "ffn_dim": ours.config.ffn_dim, "num_layers": ours.config.depth}
    return ours, diffusers.WanTransformer3DModel(**sizes, text_dim=512).to(DTYPE).requires_grad_(False)


def training(folder, x=X, checkpointed=False, compiled=False):
    """Forward, backward and AdamW. Both sides have weights in the working precision, and float32 adapters."""
    import peft

    ours, theirs = both_models()
    add_lora(ours, ours.blocks(), RANK, {})
    cast_frozen(ours, PRECISION)
    tune_blocks(ours.blocks(), checkpointed, compiled, dynamic=True, keep_attention=True)
    if checkpointed:
        theirs.enable_gradient_checkpointing()
    layers = r"blocks.*\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2)"
    theirs.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers))
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()

    def loss(model):
        t = torch.tensor([500.0])
        with autocast(CPU, PRECISION):
            output = model(x, t, Y[:1]) if model is ours else model(x.to(DTYPE), t, PADDED[:1]).sample
        return (output - x).square().mean()

    def step_of(model):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
        return lambda: (loss(model).backward(), optimizer.step(), optimizer.zero_grad())

    if checkpointed:
        return race(step_of(ours), step_of(theirs), repeats=7) | {"precision": PRECISION}
    saved = {"saved_mb": saved_bytes(ours, loss) / 1e6, "their_saved_mb": saved_bytes(theirs, loss) / 1e6}
    return race(step_of(ours), step_of(theirs)) | saved | {"precision": PRECISION}


def long_training(folder, compiled=False):
    """The step that people run: checkpointed, on 8,100 tokens."""
    return training(folder, torch.randn(1, 16, 9, 60, 60), checkpointed=True, compiled=compiled)


@torch.no_grad()
def sampling(folder):
    """Two guided steps of UniPC, from ready captions to latents."""
    import diffusers

    ours, theirs = both_models()
    freeze(ours, PRECISION, CPU)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer=theirs)
    pipeline.set_progress_bar_config(disable=True)
    inputs = {"prompt_embeds": PADDED[:1], "negative_prompt_embeds": PADDED[1:], "latents": X}

    def our_sample():
        predict = guided_predictor(ours, Y, None, torch.ones(1), (320, 320))
        with autocast(CPU, PRECISION):
            unipc(RectifiedFlow(use_timestep_transform=False), predict, X, (17, 320, 320), 2, 5.0, None)

    return race(our_sample, lambda: pipeline(**inputs, num_inference_steps=2, output_type="latent"))
