"""Every trainer outlives SIGKILLs at random moments, in a run on two ranks that saves at every other step."""

import random
import tempfile
import time
from pathlib import Path

from models.runtime.checkpoint import list_checkpoints
from tests.launch import Job, run

KILLS = 12  # for each kind of run
STEPS = 80
MAX_DELAYS = {"start": 1.0, "step": 0.3, "save": 0.02}  # seconds from each kind of moment to its kill


def commands(folder):
    """Each kind of run's script and flags. They all have loader workers and gradient accumulation."""
    # These import pytest and diffusers, which the other learning checks do without.
    from tests import wan22_files, wan_files
    from tests.episodes import episode_folder
    from tests.runs import QUIET, TRAINERS, Trainer

    found = {}
    for name in TRAINERS:
        (folder / "buckets" / name).mkdir(parents=True)
        trainer = Trainer(name, folder / name)
        found[name] = trainer.command(folder / "base", *trainer.hard_flags(folder / "buckets" / name))
    dit = found["train_dit.py"]
    run(*dit, "--steps", 2)
    found["pixel, with Muon"] = [*dit, "--preset", "pixel"]
    found["sharded"] = [*dit, "--shard"]
    found["LoRA"] = [*dit, "--init", folder / "base", "--lora-rank", 2]

    wan_files.pipeline().save_pretrained(folder / "wan")
    wan = ["train_dit.py", "--init", folder / "wan", "--data", folder / "train_dit.py", *QUIET]
    wan += ["--size", "16x32", "--frames", 5, "--workers", 1, "--grad-accum", 2, "--cache", folder / "cache"]
    found |= {"Wan": wan, "Wan with LoRA": [*wan, "--lora-rank", 2]}

    wan22_files.pipeline("i2v").save_pretrained(folder / "a14b")
    expert = ["--init", folder / "a14b", "--expert", "low", "--fps", 10, "--lora-rank", 2, "--offload"]
    found["an offloaded expert with LoRA"] = [*wan, *expert]
    episodes = ["--data", episode_folder(folder / "episodes", episodes=12), "--frames", 3]
    found["actions"] = [*dit, "--preset", "world", *episodes, "--buckets", "none"]
    return found


def kill_once(command, out, rng):
    """Kill one rank or both: while they start, at any time after a new checkpoint, or in the save after it."""
    saved = set(list_checkpoints(out))
    job = Job(*command, "--out", out, ranks=2)

    def wait_until(condition):
        while not condition():
            assert all(rank.is_alive() for rank in job.ranks), job.output
            time.sleep(0.002)

    moment = rng.choice(list(MAX_DELAYS))
    if moment != "start":
        wait_until(lambda: set(list_checkpoints(out)) - saved)
    if moment == "save":
        wait_until((out / "checkpoints/partial").exists)
    time.sleep(rng.uniform(0, MAX_DELAYS[moment]))
    assert all(rank.is_alive() for rank in job.ranks), job.output
    rng.choice([job, *job.ranks]).kill()
    job.wait()


def soak():
    from safetensors.torch import load_file

    from tests.runs import assert_equal, assert_same_run

    rng, figures = random.Random(0), {}
    with tempfile.TemporaryDirectory() as name:
        for kind, command in commands(Path(name)).items():
            killed, whole = Path(name, kind, "killed"), Path(name, kind, "whole")
            command = [*command, "--steps", STEPS, "--save-every", 2]
            in_a_save = 0
            for _ in range(KILLS):
                kill_once(command, killed, rng)
                in_a_save += (killed / "checkpoints/partial").exists()
            assert "resuming from step" in run(*command, "--out", killed, ranks=2)
            run(*command, "--out", whole, ranks=2)
            assert_same_run(killed, whole)
            if "LoRA" in kind:
                assert_equal(*(load_file(*out.glob("lora*.safetensors")) for out in (killed, whole)))
            figures[kind] = {"kills": KILLS, "in_a_save": in_a_save}
            print(kind, figures[kind], flush=True)
    return True, figures
