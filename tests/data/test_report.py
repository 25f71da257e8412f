"""report.html of every script, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from data.cli.report import COLOURS, chart, write_report
from tests.data.test_mix import write_mix
from tests.footage import gif_folder, people_folder
from tests.launch import ROOT, refuse, run

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "<img src=x onerror=document.write('ran')><b>&amp;"
# The report itself has no scripts, so this page looks at it in two frames.
VIEWER = """<!doctype html>
<iframe width=1280 src="run/report.html"></iframe><iframe width=360 src="run/report.html"></iframe>
<pre></pre><script>onload = () => { document.querySelector("pre").textContent = JSON.stringify([0, 1].map(index => {
  const page = frames[index].document;
  page.querySelectorAll("details").forEach(details => details.open = true);
  return {
    loaded: [...page.images].map(image => image.naturalWidth > 0), text: page.body.innerText,
    tags: [...page.querySelectorAll("*")].map(element => element.localName),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  };
}))}</script>"""


def browse(folder):
    (folder / "viewer.html").write_text(VIEWER)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # it refuses to start as root with its sandbox
    command = [BROWSER, *flags, (folder / "viewer.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("(?s)<pre>(.*?)</pre>", page)[1]))


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
@pytest.mark.parametrize("script", [path.name for path in sorted([*ROOT.glob("train_*.py"), *ROOT.glob("eval_*.py")])])
def test_in_a_browser(script, tmp_path):
    data, flags = tmp_path / "data", ["--size", 16, *["--steps", 2, "--log-every", 1] * script.startswith("train")]
    flags += ["--samples", data] * (script == "eval_dit.py")
    if script == "train_pose.py":
        people_folder(data, people=1)
    else:
        gif_folder(data, clips=2, frames=8)
        (data / "clip0x.txt").write_text(f"a caption {MARKUP} {'long' * 50}")
    (data / f"a file {MARKUP}.png").write_text("")
    run(script, "--data", data, "--out", tmp_path / "run", *flags)
    for seen in browse(tmp_path):
        assert seen["loaded"] and all(seen["loaded"]) and seen["overflow"] <= 0
        assert f"a file {MARKUP}.png" in seen["text"] and not {"b", "script"} & set(seen["tags"])
        assert script != "train_dit.py" or f"a caption {MARKUP}" in seen["text"]


def lines_of(page, title):
    """The lines of the chart with this title, as {colour: points}."""
    figure = re.search(f"<figcaption>{title}[:<].*?</figure>", page)[0]
    lines = re.findall(r'color: (#\w+)"><polyline points="(.*?)"', figure)
    return {colour: [tuple(map(float, point.split(","))) for point in points.split()] for colour, points in lines}


def test_curves_share_their_axes_and_keep_their_colours():
    figure = chart("Loss", {"empty": [], "short": [(0, 4.0), (5, 3.0)], "long": [(0, 4.0), (10, 2.0)]})
    assert lines_of(figure, "Loss") == {COLOURS[1]: [(60, 10), (206, 85)], COLOURS[2]: [(60, 10), (352, 160)]}
    assert ">short: 3<" in figure and ">long: 2<" in figure and "empty" not in figure


def test_the_losses_at_fixed_timesteps_share_a_chart(tmp_path):
    records = [{"step": n, "val_loss_t100": 3 / n, "val_loss_t900": 1 / n, "val_loss_fixed": 2 / n} for n in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    write_report(tmp_path, {"steps": 2})
    page = (tmp_path / "report.html").read_text()
    assert len(lines_of(page, "Validation loss by timestep")) == 2 and page.count("<svg") == 2
    assert ">t = 100: 1.5<" in page and "<dt>Validation loss at fixed timesteps<dd>1<" in page


@pytest.fixture(scope="module")
def compared(trained, tmp_path_factory):
    """A page of three runs, made as the installed command makes it. The last run has saved no checkpoint."""
    folder = tmp_path_factory.mktemp("compared")
    flags = ["--size", 16, "--frames", 4, "--steps", 2, "--log-every", 1, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", "--out", folder / MARKUP, *flags, "--lr", 0.125, "--set", "model.depth=1")
    (folder / "unsaved").mkdir()
    shutil.copy(trained / "metrics.jsonl", folder / "unsaved")
    run("__main__.py", "report", trained, folder / MARKUP, folder / "unsaved", "--out", folder / "run/report.html")
    return folder


def test_several_runs_on_one_page(compared, trained):
    page = (compared / "run/report.html").read_text()
    first, second, third = lines_of(page, "Training loss").values()
    assert first == third != second and len(second) == 2
    assert "<th>--lr<td>0.002<td>0.125<" in page and "<th>model.depth<td>2<td>1<" in page
    assert "--frames" not in page and "has not saved a checkpoint" in page and MARKUP not in page
    assert "has logged nothing" in refuse("__main__.py", "report", trained, compared / "absent")
    assert "must end in .html" in refuse("__main__.py", "report", trained, "--out", compared / "unsaved")


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
def test_several_runs_in_a_browser(compared):
    for seen in browse(compared):
        assert seen["overflow"] <= 0 and MARKUP in seen["text"] and not {"b", "img", "script"} & set(seen["tags"])


@pytest.mark.slow
def test_it_stays_small(trained, tmp_path):
    """100,000 steps, each logged in full, and a thousand sets of previews."""
    record = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])
    with (tmp_path / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(record | {"step": n, "loss": 1 / n}) + "\n" for n in range(1, 100_001))
    index = json.loads((trained / "samples/step-12/index.jsonl").read_text())
    for step in range(100, 100_001, 100):
        (tmp_path / f"samples/step-{step}").mkdir(parents=True)
        (tmp_path / f"samples/step-{step}/index.jsonl").write_text(json.dumps(index | {"step": step}) + "\n")
    write_report(tmp_path, {"steps": 100_000})
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 150_000 and "samples/step-100/" in page and "samples/step-100000/" in page


@pytest.mark.parametrize("script", ["train_dit.py", "train_pose.py"])
@pytest.mark.slow
def test_validation_on_training_files_is_marked(script, tmp_path):
    write_data = people_folder if script == "train_pose.py" else gif_folder
    flags = [script, "--data", write_data(tmp_path / "data", 1), "--out", tmp_path / "run", "--size", 16]
    flags += ["--batch-size", 2, "--workers", 0, "--sample-every", 0, "--val-every", 1]
    flags += ["--frames", 2] * (script == "train_dit.py")
    assert "validation on training files" in run(*flags, "--steps", 1)
    page = (tmp_path / "run/report.html").read_text()
    assert "<dt>Validation loss (on training files)<" in page and "<figcaption>Validation loss (on training" in page
    run(*flags, "--steps", 2, "--val-data", write_data(tmp_path / "other", 1))
    page = (tmp_path / "run/report.html").read_text()
    assert "<dt>Validation loss<" in page and "on training files" not in page


def test_a_mix_that_partly_validates_on_training_files_is_marked(tmp_path):
    gif_folder(tmp_path / "data", clips=2)
    mix = write_mix(tmp_path, [0, 1], *({"dataset_kwargs": {"data": data}} for data in ("built-in", "data")))
    flags = ["--size", 16, "--frames", 2, "--batch-size", 2, "--steps", 1, "--sample-every", 0]
    run("train_dit.py", "--mix", mix, "--out", tmp_path / "run", *flags, ranks=2)
    assert "<dt>Validation loss (partly on training files)<" in (tmp_path / "run/report.html").read_text()
