"""Makes this folder's fixtures by running the releases themselves. It needs the dev extra.

    mkdir v01 v02 && git archive 9925613 | tar -xC v01 && git archive d93c66b | tar -xC v02
    python -m tests.stored.make v01 v02

Nothing here imports today's models/ or data/.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.launch import Job
from tests.stored import (
    MADE_IN,
    STORED,
    data_rows,
    distances,
    entry_name,
    entry_names,
    fill_until,
    inside,
    metrics,
    shared_weights,
)

PROJECT = Path(MADE_IN)
MTIME = 1_700_000_000  # cache keys hold it, and every tar keeps whole seconds

# Run in the checkout of 0.2, with its own test helpers.
INPUTS = """
import re, sys, diffusers, torch, transformers
from pathlib import Path
from tests import footage, wan_files

project = Path(sys.argv[1])
footage.gif_folder(project / "clips", clips=44, stills=8, frames=4)  # from 50 files on, some are held out
footage.gif_folder(project / "few", clips=4, stills=1, frames=10)
footage.people_folder(project / "people", people=17)
wan_files.pipeline(base_dim=2, num_res_blocks=1).save_pretrained(project / "wan")

config = transformers.T5Config(vocab_size=103, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
wan_files.randomize(transformers.T5EncoderModel(config), seed=4).save_pretrained(project / "t5")
wan_files.tokenizer().save_pretrained(project / "t5")

blocks = dict(down_block_types=["DownEncoderBlock2D"] * 3, up_block_types=["UpDecoderBlock2D"] * 3)
kl = wan_files.randomize(diffusers.AutoencoderKL(block_out_channels=(4, 4, 4), norm_num_groups=2, **blocks), seed=5)
kl.save_config(project / "kl")
old_keys = {re.sub("to_out.0", "proj_attn", key): value for key, value in kl.state_dict().items()}
torch.save(old_keys, project / "kl/diffusion_pytorch_model.bin")
"""
BUCKETS = {"16x16": {"1": [1, 2], "4": [0.7, 1]}, "8x16": {"2": [1, 2]}}
MIX = {
    "rank_index_map": [0, 1],
    "dataset_setting": [
        {"dataset_kwargs": {"data": "few", "bucket_configs": BUCKETS}, "loss_weight": 3},
        {"dataset_kwargs": {"data": "built-in"}},
    ],
}
SEGMENTS = [
    {"path": "few/clip0x.gif", "cap": "the start", "cut": [0, 5]},
    {"path": "few/clip0x.gif", "cap": "a corner at the end", "cut": [4, 10], "crop": [8, 48, 4, 36]},
    {"path": "few/clip1x.gif", "cap": "a caf\u00e9"},
]
# Release 0.1 read only `dataset`, `vae`, `text_encoder`, `bucket_config`, `lr`, `log_every` and the scheduler's type.
STAGE = """dataset = dict(type="VariableVideoTextDataset", data_path="clips")
model = dict(type="STDiT3-XL/2", freeze_y_embedder=False, class_dropout_prob=0.5)
vae = dict(from_pretrained="runs/vae")
text_encoder = dict(from_pretrained="words")
scheduler = dict(type="rflow", sample_method="uniform")
bucket_config = {"16x16": {1: (1.0, 2), 4: (1.0, 4)}}
log_every = 1
epochs = 1
adam_eps = 1e-3
weight_decay = 0.5
"""
TEXT_FILES = {
    "buckets.json": json.dumps(BUCKETS),
    "mix.json": json.dumps(MIX),
    "segments.json": json.dumps(SEGMENTS),
    "stage.py": STAGE + "lr = 0.02\n",
}

DIT = dict(hidden_size=8, depth=1, num_heads=2, caption_channels=8, model_max_length=8)
DIT_ON_T5 = {key: value for key, value in DIT.items() if key != "caption_channels"}
WAN = DIT | dict(hidden_size=12, ffn_dim=12, freq_dim=8, patch_size=(2, 1, 1))
MAR = dict(encoder_embed_dim=8, encoder_depth=1, encoder_num_heads=2, diffloss_d=1, diffloss_w=8)
MAR |= dict(decoder_embed_dim=8, decoder_depth=1, decoder_num_heads=2)
POSE = dict(embed_channels=8, channel_mult=(1,), attention_levels=(0,))

QUIET = "--log-every 1 --val-every 5 --sample-every 0 --workers 0"
FAST = f"{QUIET} --warmup-steps 4 --lr 0.02"  # the weights move enough for a mistake to show in the next loss
SIZE = "--size 16 --frames 2 --batch-size 2"
CLIPS = f"--data clips {SIZE} {FAST}"
FEW = f"--data few {SIZE} {FAST}"
PROMPT = "--prompt 'card number 1' --steps 3 --format png"


@dataclass
class Case:
    command: str
    model: dict = field(default_factory=dict)  # given by --set, which 0.1 lacks, so there its presets are edited
    first: str = "--steps 2"
    then: str = "--steps 5"
    ranks: int = 1
    use: str = ""  # a command that uses the run at step 2
    # The preset's schedule in that release. Such a run is stopped by a signal, and must not follow today's preset.
    schedule: dict = field(default_factory=dict)


# Later runs use earlier ones.
BOTH = {
    "vae": Case(
        f"train_vae.py {CLIPS} --latent-noise 0.1",
        dict(width=4),
        use="eval_vae.py --vae runs/vae --data few --size 16 --frames 2",
    ),
    "dit": Case(
        f"train_dit.py {CLIPS} --masks random=0.5,image_head=0.3 --grad-accum 2 --seed 3",
        DIT,
        use=f"sample.py --ckpt runs/dit {PROMPT} --image few/clip4x.png",
    ),
    "mar": Case(
        f"train_mar.py {CLIPS} --vae runs/vae --iterations 2",
        MAR,
        use="sample.py --ckpt runs/mar --image few/clip4x.png --steps 3 --format png",
    ),
    "pose": Case(
        f"train_pose.py --data people --size 16x12 --batch-size 2 {FAST} --lr 1e-3",
        POSE,
        use="sample.py --ckpt runs/pose --image people/0/0.jpg --pose people/0/1.json --steps 3 --format png",
    ),
    "two-ranks": Case(f"train_dit.py {CLIPS} --vae runs/vae --buckets buckets.json", DIT, ranks=2),
    "mix": Case(f"train_dit.py --mix mix.json {SIZE} {FAST} --vae runs/vae", DIT, ranks=2),
    "lora": Case(
        f"train_dit.py --data few {FAST} --init runs/dit --lora-rank 2 --buckets buckets.json --cache cache/lora",
        use=f"sample.py --ckpt runs/lora {PROMPT}",
    ),
    "iddpm": Case(
        f"train_dit.py {SIZE} {QUIET} --lr 0.5 --vae runs/vae --objective iddpm",  # built-in data, the preset's warm-up
        DIT,
        use=f"sample.py --ckpt runs/iddpm {PROMPT}",
    ),
    "stopped": Case(
        f"train_dit.py --data clips {SIZE} {QUIET} --vae runs/vae",
        DIT,
        first="",
        then="",
        schedule=dict(steps=5, lr=0.02, warmup_steps=2, decay_steps=3),
    ),
    "tile": Case(
        f"train_vae.py --preset demo {FEW} --frames 3",
        dict(stride=16, patch=4, channels=4, width=4),
        use="eval_vae.py --vae runs/tile --data few --size 16 --frames 2",
    ),
    "on-tile": Case(
        f"train_dit.py --preset demo {FEW} --vae runs/tile --fps 5 --no-antialias --cache cache/on-tile",
        DIT,
        use=f"sample.py --ckpt runs/on-tile {PROMPT}",
    ),
    "kl": Case(
        f"train_vae.py --init kl {FEW} --lr 1e-3", use="eval_vae.py --vae runs/kl --data few --size 16 --frames 2"
    ),
    "on-kl": Case(f"train_dit.py {FEW} --vae runs/kl --text-encoder t5 --cache cache/on-kl", DIT_ON_T5),
    "mar-cached": Case(f"train_mar.py {FEW} --vae runs/vae --window first --stretch --cache cache/mar-cached", MAR),
    "open-sora": Case("train_dit.py stage.py --val-every 5 --sample-every 0 --workers 0 --dtype fp32", DIT),
}
ONLY_0_2 = {
    "pixel": Case(
        f"train_dit.py --preset pixel {CLIPS} --set adam.betas=0.5,0.8 frozen=t_embedder muon=2 rflow.logit_std=0.7",
        DIT | dict(head_width=8),
        use=f"sample.py --ckpt runs/pixel {PROMPT}",
    ),
    "epochs": Case(
        f"train_dit.py --preset pixel --data segments.json {SIZE} {FAST} --batch-size 1 --frame-interval 2 "
        "--cache cache/epochs",
        DIT | dict(head_width=8),
        first="--epochs 1",
        then="--epochs 2",
    ),
    "adapter": Case(
        f"train_dit.py {FEW} --init runs/dit --lora runs/lora/lora.safetensors",
        use=f"sample.py --ckpt runs/dit --lora runs/adapter/lora.safetensors --lora-scale 4 {PROMPT}",
    ),
    "wan-tiny": Case(f"train_dit.py --preset wan-tiny {FEW} --vae runs/vae", WAN),
    "wan": Case(
        f"train_dit.py {FEW} --frames 5 --init wan --lora-rank 2 --cache cache/wan --vae wan --text-encoder wan",
        use=f"sample.py --ckpt wan --lora runs/wan/lora.safetensors --size 16 --frames 5 {PROMPT}",
    ),
}
BUILT_IN_CACHE = f"train_dit.py --init runs/dit {SIZE} --workers 0 --cache cache/built-in --out runs/built-in"
DRY_RUNS = [
    "train_dit.py --preset tiny",
    "train_dit.py --preset tiny --objective iddpm --text-encoder t5",
    "train_dit.py --preset pixel",
    "train_dit.py --preset wan-tiny",
    "train_dit.py --init wan --size 16 --frames 5",
    "train_mar.py",
    "train_pose.py",
    "train_vae.py",
    "train_vae.py --preset demo",
]

STOP_AT_STEP_2 = """
import signal, torch
def clip(*args, calls=[], original=torch.nn.utils.clip_grad_norm_):
    calls.append(0)
    if len(calls) == 2: os.kill(os.getpid(), signal.SIGTERM)
    return original(*args)
torch.nn.utils.clip_grad_norm_ = clip
"""
LOG_HASHED_TEXT = """
import hashlib
def sha256(data=b"", original=hashlib.sha256, **options):
    with open("hashed.txt", "ab") as file: file.write(bytes(data) + b"\\n")
    return original(data, **options)
hashlib.sha256 = sha256
"""


@dataclass
class Release:
    name: str
    checkout: Path

    def job(self, command, before="", ranks=1):
        script, *flags = shlex.split(command)
        start = inside(PROJECT) + f"import sys; sys.path.insert(0, {str(self.checkout)!r})\n"
        start += f"import models; assert models.__path__ == [{str(self.checkout / 'models')!r}]\n"
        return Job(self.checkout / script, *flags, before=start + before, ranks=ranks)

    def run(self, command, **options):
        job = self.job(command, **options)
        assert job.wait() == 0, f"{command}\n{job.output}"
        return job.output

    def command(self, name, case):
        settings = [f"model.{key}={value}".replace(" ", "") for key, value in case.model.items()]
        flags = ["--set", *settings] if settings and self.name == "0.2" else []
        return f"{case.command} {shlex.join([*flags, '--out', f'runs/{name}'])}"

    def edit_presets(self, case):
        task = re.match(r"train_(\w+)", case.command)[1]
        module = f"models.{task}_presets" if self.name == "0.1" else f"models.presets.{task}"
        code = f"from {module} import PRESETS\nfor preset in PRESETS.values():\n"
        code += f"    preset['flags'].update({case.schedule})\n"
        return code + (f"    preset.get('model', {{}}).update({case.model})\n" if self.name == "0.1" else "")


def write_json(name, content):
    (STORED / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def write_inputs(folder, checkout):
    subprocess.run([sys.executable, "-c", INPUTS, folder], cwd=checkout, check=True)
    for name, text in TEXT_FILES.items():
        (folder / name).write_text(text)
    for path in folder.rglob("*"):
        os.utime(path, (MTIME, MTIME))


def restore(copy):
    shutil.rmtree(PROJECT)
    shutil.copytree(copy, PROJECT)


def cache_keys(cache):
    """The texts whose hashes name the entries, as the release itself spelled them."""
    hashed = (PROJECT / "hashed.txt").read_text(errors="replace").split("\n")
    keys = {entry_name(key): key for key in hashed}
    return sorted(keys[name] for name in entry_names(cache))


def pack(release):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=MTIME, deep=False)

    with tarfile.open(STORED / f"{release.name}.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(PROJECT.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def store(release, name, case):
    """Train to step 2, and use the result."""
    command = release.command(name, case)
    before = release.edit_presets(case) + (STOP_AT_STEP_2 if case.schedule else "")
    release.run(f"{command} {case.first}", before=before + LOG_HASHED_TEXT, ranks=case.ranks)
    record = {"command": command, "then": case.then, "ranks": case.ranks, "use": case.use}
    record["cache_keys"] = cache_keys(PROJECT / "cache" / name)
    (PROJECT / "hashed.txt").unlink()
    if case.use:
        release.run(f"{case.use} --out expected/{name}")
    return record


def go_on(release, name, case):
    out = PROJECT / "runs" / name
    before = shared_weights(out)
    output = release.run(
        f"{release.command(name, case)} {case.then}", before=release.edit_presets(case), ranks=case.ranks
    )
    step = int(re.search(r"resuming from step (\d+)", output)[1])
    return {"step": step, "metrics": metrics(out), "moved": distances(before, shared_weights(out))}


def freeze(release, cases, inputs, scratch):
    restore(inputs)
    if release.name == "0.1":
        shutil.rmtree(PROJECT / "wan")
    runs = {name: store(release, name, case) for name, case in cases.items()}
    data = {name: data_rows(PROJECT / "runs" / name, PROJECT) for name in ("dit", "pose")}
    pack(release)
    at_step_2 = shutil.copytree(PROJECT, scratch / release.name)
    for name, case in cases.items():
        runs[name] |= go_on(release, name, case)
        restore(at_step_2)

    cache = PROJECT / "cache/built-in"
    fill_until(release.job(BUILT_IN_CACHE, before=LOG_HASHED_TEXT), lambda: len(entry_names(cache)) > 20)
    first_rows = [key for key in cache_keys(cache) if re.search(r"\D[0-2] \(", key)]
    write_json(release.name, {"runs": runs, "data": data, "built_in": {"command": BUILT_IN_CACHE, "keys": first_rows}})


def freeze_interface(release):
    flags = {}
    for script in sorted(path.name for path in release.checkout.glob("[a-z]*.py")):
        headings = re.findall(r"(?m)^  (-\S.*?)(?:  |$)", release.run(f"{script} --help"))
        flags[script] = " ".join(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(headings)))
    write_json("flags-0.2", flags)

    settings = {}
    for index, command in enumerate(DRY_RUNS):
        output = release.run(f"{command} --dry-run --out runs/dry-{index}")
        # The size rule fills in what the pixel preset lists as None, and --set cannot spell that.
        output = re.sub(r"(?m)^  (model\.patch_size|model\.input_pool|rflow\.shift)=None\n", "", output)
        settings[command] = re.findall(r"(?m)^  ([\w.]+=.*)", output)
    write_json("settings-0.2", settings)


def main(first, second):
    PROJECT.mkdir()
    try:
        with tempfile.TemporaryDirectory(prefix="nanoreel-") as folder:
            scratch = Path(folder)
            # A run records its script's path, so the scripts run from copies.
            old, new = (
                Release(name, shutil.copytree(checkout, scratch / f"release-{name}"))
                for name, checkout in (("0.1", first), ("0.2", second))
            )
            write_inputs(scratch / "inputs", new.checkout)
            freeze(old, BOTH, scratch / "inputs", scratch)
            freeze(new, BOTH | ONLY_0_2, scratch / "inputs", scratch)
            freeze_interface(new)
    finally:
        shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(*sys.argv[1:])
