"""The report's charts."""

import json
import re

from data.cli.page import COLOURS, chart
from data.cli.report import write_report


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
