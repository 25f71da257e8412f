"""report.html of real runs, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from data.cli.report import compare_runs, write_report
from models.runtime.console import InputError
from tests.footage import gif_folder, people_folder
from tests.launch import refuse, run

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


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
@pytest.mark.parametrize("script", ["train_dit.py", "train_pose.py", "eval_dit.py", "eval_vae.py"])
def test_in_a_browser(script, tmp_path):
    data, flags = tmp_path / "data", ["--size", 16, *["--steps", 2, "--log-every", 1] * script.startswith("train")]
    flags += ["--samples", data] * (script == "eval_dit.py")
    if script == "train_pose.py":
        people_folder(data, people=1)
        flags += ["--set", "sampling.steps=2"]
    else:
        gif_folder(data, clips=2, frames=8)
        (data / "clip0x.txt").write_text(f"a caption {MARKUP} {'long' * 50}")
    (data / f"a file {MARKUP}.png").write_text("")
    run(script, "--data", data, "--out", tmp_path / "run", *flags)
    for seen in browse(tmp_path):
        assert seen["loaded"] and all(seen["loaded"]) and seen["overflow"] <= 0
        assert f"a file {MARKUP}.png" in seen["text"] and not {"b", "script"} & set(seen["tags"])
        assert script != "train_dit.py" or f"a caption {MARKUP}" in seen["text"]
        assert ("Validation loss (on training files)" in seen["text"]) == script.startswith("train")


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
    first, second, third = re.findall('points="(.*?)"', re.search("Training loss.*?</figure>", page)[0])
    assert first == third != second and len(second.split()) == 2
    assert "<th>--lr<td>0.002<td>0.125<" in page and "<th>model.depth<td>2<td>1<" in page
    assert "--frames" not in page and "has not saved a checkpoint" in page and MARKUP not in page
    with pytest.raises(InputError, match="has logged nothing"):
        compare_runs([trained, compared / "absent"])
    assert "must end in .html" in refuse("__main__.py", "report", trained, "--out", compared / "unsaved")


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
def test_several_runs_in_a_browser(compared):
    for seen in browse(compared):
        assert seen["overflow"] <= 0 and MARKUP in seen["text"] and not {"b", "img", "script"} & set(seen["tags"])


def test_it_stays_small(trained, tmp_path):
    """20,000 steps, each logged in full, and 200 sets of previews."""
    record = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])
    with (tmp_path / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(record | {"step": n, "loss": 1 / n}) + "\n" for n in range(1, 20_001))
    index = json.loads((trained / "samples/step-12/index.jsonl").read_text())
    for step in range(100, 20_001, 100):
        (tmp_path / f"samples/step-{step}").mkdir(parents=True)
        (tmp_path / f"samples/step-{step}/index.jsonl").write_text(json.dumps(index | {"step": step}) + "\n")
    write_report(tmp_path, {"steps": 20_000})
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 150_000 and "samples/step-100/" in page and "samples/step-20000/" in page


def test_validation_on_held_out_data_has_no_mark(trained):
    page = (trained / "report.html").read_text()
    assert "<dt>Validation loss<" in page and "on training files" not in page
