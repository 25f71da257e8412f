"""Training with --mix, and mix files in YAML."""

import shutil

import pytest

from data.mix import read_mix
from models.runtime.checkpoint import list_checkpoints
from models.runtime.console import InputError
from models.vae.base import Grid
from tests.datasets import MODULE, SMALL, SOURCE, make, write_mix
from tests.footage import gif_folder
from tests.launch import lines, logged, refuse, run
from tests.runs import assert_same_run, on_call


def stopped_at(step, whole, copy):
    """A copy of a run without its checkpoints after this step."""
    for later, path in list_checkpoints(shutil.copytree(whole, copy)).items():
        if later > step:
            shutil.rmtree(path)
    return copy


def test_four_ranks_mix_two_datasets_in_groups_of_two(clips, tmp_path):
    gif_folder(tmp_path / "data", clips=2)
    short = {"loss_weight": 3, "dataset_kwargs": {"data": "data", "bucket_configs": {"8x24": {"5": [1, 1]}}}}
    mix = write_mix(tmp_path, [0, 1], {"dataset_kwargs": {"data": str(clips)}}, short)
    flags = ["train_dit.py", "--mix", mix, *SMALL, "--frames", 2, "--sp-size", 2]
    plan = run(*flags, "--out", tmp_path / "plan", "--dry-run", "--world-size", 8)
    assert ["7", "1", "1/2", "1.5000"] in [line.split()[:4] for line in plan.splitlines()]

    run(*flags, "--out", tmp_path / "whole", "--steps", 5, "--val-every", 5, "--save-every", 3, ranks=4)
    run(*flags, "--out", stopped_at(3, tmp_path / "whole", tmp_path / "parts"), ranks=4)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    for line in lines(tmp_path / "whole/metrics.jsonl"):
        assert line["loss"] == pytest.approx((0.5 * line["loss/0"] + 1.5 * line["loss/1"]) / 2, rel=1e-5)


def test_a_weight_scales_its_datasets_gradient(trained, clips, tmp_path):
    """With weights 2 and 0, two ranks have the gradient of the first dataset alone."""
    flags = ["train_dit.py", *SMALL, "--frames", 2, "--init", trained, "--steps", 1, "--val-every", 1]
    flags += ["--set", "hold_out_small=False"]
    mix = write_mix(
        tmp_path,
        [0, 1],
        {"dataset_kwargs": {"data": str(clips)}},
        {"dataset_kwargs": {"data": "built-in"}, "loss_weight": 0},
    )
    run(*flags, "--out", tmp_path / "mixed", "--mix", mix, ranks=2)
    run(*flags, "--out", tmp_path / "alone", "--data", clips)
    assert logged(tmp_path / "mixed", "grad_norm") == pytest.approx(logged(tmp_path / "alone", "grad_norm"), rel=1e-5)
    assert "<dt>Validation loss (partly on training files)<" in (tmp_path / "mixed/report.html").read_text()


def test_a_class_by_index_resumes_exactly(tmp_path):
    setting = {
        "dataset_target": "mine.Indexed",
        "dataset_kwargs": {"count": 7},
        "dataloader_kwargs": {"num_workers": 1},
    }
    flags = ["train_dit.py", "--mix", write_mix(tmp_path, [0], setting), *SMALL, "--frames", 2, "--sample-every", 5]
    assert "partition 1 of 2" in run(*flags, "--out", tmp_path / "whole", "--steps", 5, "--save-every", 3, ranks=2)
    assert "from step 3" in run(*flags, "--out", stopped_at(3, tmp_path / "whole", tmp_path / "parts"), ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_stream_starts_again_and_says_that_a_resume_is_not_exact(tmp_path):
    mix = write_mix(tmp_path, [0], {"dataset_target": "mine.Streamed"})
    flags = ["train_dit.py", "--mix", mix, *SMALL, "--frames", 2, "--out", tmp_path / "run", "--val-every", 2]
    show = on_call("models.text_encoder.WordEncoder.forward", [2], "print(args[1])")
    assert "['collated', 'collated']" in run(*flags, "--steps", 4, before=show)
    assert "not exact" in run(*flags, "--steps", 5)
    assert "--cache" in refuse(*flags, "--steps", 6, "--cache", tmp_path / "cache")
    assert "--val-data" in refuse(*flags, "--steps", 6, "--val-data", tmp_path)


def test_a_saved_mix_imports_nothing_until_it_is_typed_again(tmp_path):
    mix, out, marker = write_mix(tmp_path, [0], {"dataset_target": "mine.Streamed"}), tmp_path / "run", tmp_path / "ran"
    (tmp_path / "mine.py").write_text(f"{MODULE}\nopen({str(marker)!r}, 'w').close()\n")
    run("train_dit.py", "--mix", mix, *SMALL, "--frames", 2, "--out", out, "--steps", 1)
    marker.unlink()
    copied = ["--flags-from", out, "--out", tmp_path / "copy"]
    for flags in (["--resume", out], ["--resume", out, "--dry-run"], ["--out", out], copied, [*copied, "--dry-run"]):
        assert f"--mix {mix} again" in refuse("train_dit.py", *flags, "--steps", 2) and not marker.exists()
    run("train_dit.py", "--resume", out, "--mix", mix, "--steps", 2)
    assert marker.exists() and len(logged(out)) == 2


def read_entries(folder, entries):
    text = f"video_training_data_config:\n  rank_index_map: [0]\n  dataset_setting: [{entries}]\n"
    make(folder, {"mine.py": MODULE, "mix.yaml": text})
    return read_mix(folder / "mix.yaml", SOURCE, Grid(), may_import=True).parts


@pytest.mark.parametrize("name", ["2024-13-01", "2024_01", "010", "1.10", "no", "0", "12:30"])
def test_a_name_in_yaml_is_text(tmp_path, name):
    [part] = read_entries(tmp_path, f"{{dataset_kwargs: {{data: {name}, root: {name}, caption_column: {name}}}}}")
    assert part.source.path == part.source.layout.root == tmp_path / name
    assert part.source.layout.caption_column == name


@pytest.mark.parametrize(
    "entry, cause",
    [
        ("{dataset_kwargs: {data: a}, dataset_kwargs: {data: b}}", "mix.yaml: 'dataset_kwargs' is there twice"),
        ("{dataset_kwargs: {data: a, bucket_configs: {8x8: {2: [1, 2]}, 8x8: {4: [1, 1]}}}}", "'8x8' is there twice"),
        ("{dataset_kwargs: {data: a, bucket_configs: {8x8: {2: [1, 2], 2: [1, 1]}}}}", "'2' is there twice"),
        ("{dataset_target: mine.Streamed, dataset_kwargs: {day: 2024-13-01}}", "quotes"),
        ("{dataset_kwargs: {data: a, 16: [1, 2]}}", "16: no such setting"),
        ("{dataset_kwargs: {data: }}", "needs data"),
    ],
)
def test_mistakes_in_yaml(tmp_path, entry, cause):
    with pytest.raises(InputError, match=cause):
        read_entries(tmp_path, entry)


def test_a_yaml_merge_may_override_a_key(tmp_path):
    parts = read_entries(tmp_path, "&first {dataset_kwargs: {data: 01}, loss_weight: 2}, {<<: *first, loss_weight: 3}")
    assert [(part.source.path.name, part.loss_weight) for part in parts] == [("01", 2), ("01", 3)]
