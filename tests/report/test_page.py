import base64
import html.parser
import io
import pathlib
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.report.helpers import results, tsa_results, write_run
from tsa_jax.core.errors import UserError
from tsa_jax.report import canvas, plots, write_report
from tsa_jax.report.runs import Run, load_runs

ODD = ("<b>$\\frac$ & $", "_鳥\x01\udcff")
PHASES = ("meta", "tsa", "control")


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.figures, self.text = set(), [], {}, ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[name] for name in ("href", "src") if name in attributes]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].split(",")[1]))
            self.figures[attributes["alt"]] = "".join(svg.itertext())

    def handle_data(self, data):
        self.text += data


def test_one_page_holds_everything_and_keeps_odd_names_as_text(tmp_path):
    runs = [
        write_run(tmp_path / "<u>tsa", tsa_results(ODD), PHASES),
        write_run(tmp_path / "maml", results(np.linspace(0, 1, 40))),
        write_run(tmp_path / "sines", results([1, 2], metric="mse")),
    ]
    write_report(runs, str(tmp_path / "new" / "report.html"))
    page = Page(tmp_path / "new" / "report.html")
    assert not page.tags & {"b", "u", "script"}
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for words in ("<u>tsa", ODD[0], "its control", r"\begin{tabular}", "| Run |", "1.500 ± 6.353"):
        assert words in page.text
    assert set(page.figures) == {
        "Accuracy (%) of each run",
        "Loss: meta-training",
        "Loss: after clustering",
        "Validation: meta-training",
        "Validation: after clustering",
        "Cluster usage by domain",
        "Task signatures",
        "Support loss against inner steps",
        "Query score against inner steps",
    }
    for figure in ("Cluster usage by domain", "Task signatures"):
        assert ODD[0] in page.figures[figure] and "_鳥" in page.figures[figure]


def test_tsa_and_its_control_share_a_panel_and_curves_survive_a_kill(tmp_path):
    folder = write_run(tmp_path / "run", tsa_results(), PHASES)
    with open(pathlib.Path(folder, "metrics.jsonl"), "a") as file:
        file.write('{"phase": "tsa", "st\n{"phase": "tsa", "step": 20, "val": 0.9}\n')
    (run,) = load_runs([folder])
    plots.run_panels(run)["Validation: after clustering"](axes := Figure().subplots())
    assert {line.get_color(): line.get_xydata().tolist() for line in axes.lines} == {
        canvas.look("control")[0]: [[10, 20], [20, 40], [40, 80]],
        canvas.look(canvas.METHOD)[0]: [[10, 20], [20, 90], [40, 80]],
    }


def test_a_short_phase_fills_a_panel_of_its_own_beside_long_ones():
    long, short = {1: 90.0, 12_000: 50.0}, {1: 0.3, 100: 0.2}
    phases = {"warm_start": long, "meta": short, "tsa_warm": long, "wide_control": short}
    run = Run("run", tsa_results(), {(phase, "loss"): curve for phase, curve in phases.items()})
    ends = []
    for panel in plots.learning_panels(run).values():
        panel(axes := Figure().subplots())
        ends.append((axes.get_xlim()[1], axes.get_ylim()[1]))
    np.testing.assert_allclose(ends, [(12_000, 90), (100, 0.3)] * 2, rtol=0.1)


def test_runs_are_named_by_as_much_of_the_path_as_tells_them_apart(tmp_path):
    folders = [write_run(tmp_path / name, results([0, 1])) for name in ("a/x", "b/x", "b/y")]
    runs = load_runs([*folders, folders[0] + "/", folders[2] + "/results.json"])
    assert [run.name for run in runs] == ["a/x", "b/x", "y", "results.json"]


def test_mistakes_are_named_and_nothing_is_overwritten(tmp_path):
    good, output = write_run(tmp_path / "good", results([0, 1])), tmp_path / "report.html"
    damaged = write_run(tmp_path / "damaged", results([0, 1], config={}))
    output.write_text("old")
    for runs, target, message in [
        ([], output, "nothing to report"),
        ([good, str(tmp_path / "absent")], output, "absent"),
        ([good, damaged], output, "damaged"),
        ([good], tmp_path, "not an HTML file"),
        ([good], f"{good}/results.json", "not an HTML file"),
        ([good], output / "inside.html", "Cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(runs, str(target))
    assert output.read_text() == "old"


def test_the_overview_grows_a_row_for_the_clusters():
    plain = Image.open(io.BytesIO(plots.overview(results([0, 1]))))
    full = Image.open(io.BytesIO(plots.overview(tsa_results(ODD, "mse"))))
    assert plain.format == "PNG" and full.height > 1.5 * plain.height
    assert np.asarray(full)[: plain.height].std() > 0
