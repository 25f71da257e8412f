"""Our results for each kind of reference case, computed on the case's device. It needs no optional package."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from data.keypoints import read_keypoints
from models.conditioning import guided_predictor
from models.diffusion import IDDPM, RectifiedFlow, frame_mean, where_frames
from models.gaussian import GaussianDiffusion
from models.mar import MAR, MARConfig, patchify, unpatchify
from models.metrics import VAELoss, load_lpips, psnr, ssim
from models.pose_map import PoseMap
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.presets.dit import read_dit
from models.presets.mar import read_mar
from models.presets.pose import read_pose
from models.presets.vae import load_autoencoder
from models.runtime.pretrained import ExternalCheckpoint
from models.runtime.weights import build_with_weights
from models.stdit import STDiT3, STDiTConfig
from models.vae.base import mean_and_logvar
from tests.reference import CASES, Case, Given


def load_dit(name, loaded=None):
    saved = read_dit(str(name), loaded)
    return build_with_weights(lambda: STDiT3(STDiTConfig(**saved["config"]["model"])), saved["model"], name)


def write_dit(case, folder, save=torch.save, name="pytorch_model.bin"):
    """A folder in the hub's layout."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(case.config.get("model", case.config) | {"model_type": "STDiT3"}))
    save(case.weights(), Path(folder, name))
    return folder


def dit_of(case):
    return load_dit("case", ExternalCheckpoint(case.weights(), case.config.get("model", case.config))).to(case.device)


def conditions(inputs):
    mask = inputs["mask"] != 0 if "mask" in inputs else torch.ones_like(inputs["y"][:, 0, :, 0], dtype=torch.bool)
    return inputs["y"][:, 0], mask, inputs["fps"], (inputs["height"][0].item(), inputs["width"][0].item())


def flow_of(case):
    settings, inputs = case.config["scheduler"], case.inputs
    flow = RectifiedFlow(**{key: settings[key] for key in RectifiedFlow.__dataclass_fields__ if key in settings})
    assert settings.get("num_timesteps", 1000) == 1000
    return flow, tuple(int(inputs[key][0]) for key in ("num_frames", "height", "width"))


def gradients(model):
    return {f"grad.{name}": parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def stdit(case, model=None):
    x, x_mask = case.inputs["x"], case.inputs.get("x_mask")
    out = (model or dit_of(case))(x, case.inputs["timestep"], *conditions(case.inputs), x_mask)
    return {"out": out if x_mask is None else where_frames(x_mask, out, out.new_zeros(()))}


def rflow_loss(case):
    inputs, model, (flow, shape) = case.inputs, dit_of(case), flow_of(case)
    x, noise, x_mask, t = inputs["x"], inputs["noise"], inputs.get("x_mask"), flow.times(inputs["u"], shape)
    output = model(flow.add_noise(x, noise, t, x_mask), t, *conditions(inputs), x_mask, inputs["drop"])
    loss = flow.loss(output, x, noise, t, x_mask)
    loss.mean().backward()
    return {"t": t, "loss": loss} | gradients(model)


@torch.no_grad()
def rflow_sample(case):
    inputs, (flow, shape), times = case.inputs, flow_of(case), []
    predict = guided_predictor(dit_of(case), *conditions(inputs))
    steps, guidance = (case.config["scheduler"][key] for key in ("num_sampling_steps", "cfg_scale"))

    def recording(z, t, x_mask):
        times.append(t)
        return predict(z, t, x_mask)

    noise = Given(inputs.get("step_noise", []))
    out = flow.sample(recording, inputs["z"], shape, steps, guidance, inputs.get("frame_mask"), noise)
    return {"out": out, "timesteps": torch.stack(times)}


def write_autoencoder(case, folder):
    """The case's weights as a user would have them: a file, and a config.json for what shapes cannot tell."""
    spatial = case.config.get("spatial", case.config)
    config = {"norm_num_groups": spatial["groups"], "scaling_factor": spatial["scale"]}
    if "temporal" in case.config:
        config |= {key: (case.config | case.config["temporal"])[key] for key in ("num_groups", "micro_frame_size")}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    torch.save({"model": case.weights()}, Path(folder, "weights.ckpt"))
    return str(Path(folder, "weights.ckpt"))


@torch.no_grad()
def through_autoencoder(case, draws_of):
    with tempfile.TemporaryDirectory() as folder:
        vae = load_autoencoder(write_autoencoder(case, folder)).to(case.device)
    x, draws = case.inputs["x"], draws_of(vae)
    moments = vae.encode(x if x.dim() == 5 else x[:, :, None], draws)
    latent = vae.sample(moments, draws)
    results = (*mean_and_logvar(moments), latent, vae.decode(latent, x.shape[2] if x.dim() == 5 else 1))
    return dict(zip(("mean", "logvar", "latent", "decoded"), results, strict=True))


def kl_vae(case):
    results = through_autoencoder(case, lambda vae: Given([case.inputs["noise"][:, :, None]]))
    return {key: value[:, :, 0] for key, value in results.items()}


def video_vae(case):
    spatial, temporal = case.inputs["spatial_noise"], case.inputs["temporal_noise"]
    return through_autoencoder(case, lambda vae: Given([*spatial.split(vae.chunks(spatial.shape[2]), 2), temporal]))


def write_lpips(case, folder):
    """The two files, in torch's old format as they are published."""
    trunk = {key: value for key, value in case.weights().items() if key.startswith("features")}
    heads = {key: value for key, value in case.weights().items() if key not in trunk}
    for name, weights in {"vgg16.pth": trunk | {"classifier.0.bias": torch.ones(1)}, "vgg.pth": heads}.items():
        torch.save(weights, Path(folder, name), _use_new_zipfile_serialization=False)
    return Path(folder)


def lpips_of(case):
    with tempfile.TemporaryDirectory() as folder:
        return load_lpips([write_lpips(case, folder)]).to(case.device)


def lpips(case):
    return {"distance": lpips_of(case)(case.inputs["a"], case.inputs["b"])}


def vae_loss(case):
    leaves = {name: case.inputs[name].requires_grad_() for name in ("reconstruction", "moments")}
    network = lpips_of(case) if case.config["perceptual_weight"] else None
    parts = VAELoss(**case.config)(case.inputs["x"], *leaves.values(), network)
    parts["loss"].mean().backward()
    return {name: part.mean() for name, part in parts.items()} | {f"grad.{n}": leaf.grad for n, leaf in leaves.items()}


def metrics(case):
    a, b = (case.inputs[name].double() / 255 for name in "ab")
    return {"psnr": psnr(a, b), "ssim": ssim(a, b), "psnr_mean": psnr(a, b).mean(), "ssim_mean": ssim(a, b).mean()}


def gaussian(case):
    config, inputs = case.config, case.inputs
    process = GaussianDiffusion(config["schedule"], config["steps"], config["respacing"])
    x, t, noise, output, x_mask = *(inputs[key] for key in ("x0", "t", "noise", "output")), inputs.get("frame_mask")
    objective = IDDPM()
    vars(objective)["process"] = process
    x_t = objective.add_noise(x, noise, t, x_mask)
    terms = process.losses(output.requires_grad_(), x, x_t, noise, t)
    mse, vb = (term.flatten(1).mean(1) if x_mask is None else frame_mean(term, x_mask) for term in terms)
    (mse + vb if x_mask is None else objective.loss(output, x, noise, t, x_mask)).mean().backward()
    step = (output, x_t, t, inputs["step_noise"], float(config["clip"]))
    steps = {"ddpm": process.ddpm(*step, config["temperature"]), "ddim": process.ddim(*step, config["eta"])}
    return {"x_t": x_t, "model_t": process.timesteps(t), "mse": mse, "vb": vb, "grad.output": output.grad} | steps


def mar_of(case, path=None):
    """Through the reader, from a file or from the case's weights. Shapes cannot tell the heads."""
    saved = read_mar(str(path), None if path else ExternalCheckpoint(case.weights(), {}), num_heads=1)
    heads = {key: case.config[key] for key in ("encoder_num_heads", "decoder_num_heads")}
    config = replace(MARConfig(**saved["config"]["model"]), **heads)
    return build_with_weights(lambda: MAR(config), saved["model"], path).to(case.device).eval()


def mar_inputs(case):
    return case.inputs["tokens"], case.inputs["cond"], case.inputs["mask"].flatten().nonzero()[:, 0]


@torch.no_grad()
def mar(case, path=None):
    return {"z": mar_of(case, path).context(*mar_inputs(case))[:, case.inputs["rows"]]}


def mar_loss(case):
    model, (tokens, cond, hidden) = mar_of(case), mar_inputs(case)
    t, noise = (case.inputs[key].flatten(0, 1)[hidden][None] for key in ("timesteps", "noise"))
    loss = model(tokens, cond, hidden, t, noise).mean()
    loss.backward()
    return {"loss": loss} | gradients(model)


def mar_sample(case):
    inputs, patch, cond = case.inputs, case.config["patch_size"], case.inputs["cond"].transpose(1, 2)
    process = GaussianDiffusion("cosine", respacing=case.config["num_sampling_steps"])
    settings = (inputs["noise"].flatten(1, 2), process, int(inputs["num_iter"]), float(inputs["temperature"]))
    tokens = mar_of(case).sample_tokens(patchify(cond, patch), inputs["orders"].cpu().numpy(), *settings)
    return {"latents": unpatchify(tokens, patch, cond.shape[3]).transpose(1, 2).flatten(0, 1)}


def pose_of(case):
    saved = read_pose("case", ExternalCheckpoint(case.weights(), {}))
    config = PoseConfig(**saved["config"]["model"])
    return build_with_weights(lambda: PoseUNet(config), saved["model"], "case").to(case.device).eval()


def pose_output(model, x, inputs):
    return model(x, inputs["pose"], inputs["t"], inputs["source"] * inputs["keep"].view(-1, 1, 1, 1))


@torch.no_grad()
def pose_unet(case):
    return {"out": pose_output(pose_of(case), case.inputs["x"], case.inputs)}


def pose_loss(case):
    model, objective, (x, noise, t) = pose_of(case), PoseDiffusion(), (case.inputs[k] for k in ("target", "noise", "t"))
    x_t = objective.process.add_noise(x, noise, t)
    mse, vb = objective.losses(pose_output(model, x_t, case.inputs), x, x_t, noise, t)
    (mse + vb).mean().backward()
    return {"mse": mse, "vb": vb, "loss": (mse + vb).mean()} | gradients(model)


def pose_sample(case):
    inputs, sampling = case.inputs, PoseSampling("ddim", case.config["steps"], case.config["guidance"])
    arguments = (pose_of(case), inputs["source"], inputs["pose"], sampling)
    sample, edited = (
        PoseDiffusion().sample(*arguments, Given([inputs["noise"], *inputs["reference_noise"]]), edit)
        for edit in (None, (inputs["reference"], inputs["mask"].float()))
    )
    return {"sample": sample, "edited": edited, "edited_kept": edited * (1 - inputs["mask"].float())}


def pose_map(case):
    keypoints, scaled_size, crop = (case.inputs[key].cpu().numpy() for key in ("keypoints", "scaled_size", "crop"))
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "pose.txt"), keypoints)
        joints = read_keypoints(path, None) * scaled_size[::-1] - crop
    found = torch.from_numpy(PoseMap()(joints, (case.config["height"], case.config["width"]))) / 255
    return {"colour": found[:3], "distance": found[3:]}


KINDS = {kind.__name__: kind for kind in (stdit, rflow_loss, rflow_sample, gaussian, mar, mar_loss, mar_sample)}
KINDS |= {kind.__name__: kind for kind in (kl_vae, video_vae, lpips, vae_loss, metrics)}
KINDS |= {kind.__name__: kind for kind in (pose_unet, pose_loss, pose_sample, pose_map)}


def write_released(folder):
    """A small model in Open-Sora's layout. Returns what --ckpt or --init takes, and the flags for its encoders."""
    dit = write_dit(Case(CASES / "stdit-masked-odd.npz"), folder / "dit")
    vae = write_autoencoder(Case(CASES / "video_vae-22-frames.npz"), folder / "vae")
    return [dit, "--vae", vae, "--text-encoder", "words"]
