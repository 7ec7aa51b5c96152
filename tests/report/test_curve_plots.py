import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.report.helpers import results, tsa_results
from tsa_jax.cli.main import main
from tsa_jax.core.errors import UserError
from tsa_jax.data.curves import RegressionTasks
from tsa_jax.io.results import write_record
from tsa_jax.report import canvas, curve_plots
from tsa_jax.report.runs import load_runs


def fitted(method, level, support=0.0):
    fit = {"domain": "linear", "truth": [0, 1], "support_x": [support], "support_y": [0.5]}
    fit |= {"curves": {method: [level, None]}, "bands": {method: [[-1, -2], [3, 4]]}}
    found = tsa_results(("sinusoid", "linear"), "mse") | {"method": method, "fits": [fit]}
    found["config"] |= {"dataset": ["regression2"], "seed": 3, "queries": 2}
    return found | {"episode_clusters": [1, 0, 1, 1]}


def drawn(runs, monkeypatch):
    """The axes of each panel, by row."""

    def draw(panel):
        panel(axes := Figure().subplots())
        return axes

    monkeypatch.setattr(canvas, "png", lambda rows, *_: [list(map(draw, row)) for row in rows])
    return curve_plots.picture(load_runs(runs))


def test_fits_share_a_panel_only_on_the_same_task_and_groups_show_their_tasks(monkeypatch):
    runs = {"a": fitted("tsa_maml", 7), "b": fitted("tsa_alpaca", 8), "c": fitted("maml", 9, 1.0)}
    (scores, *_), (fit,), _, (large, small) = drawn(runs, monkeypatch)
    colours = [line.get_color() for line in scores.lines[:6]]  # Each run's, then its control's.
    assert len(set(colours)) == 6 and [x.get_color() for x in fit.lines[1:3]] == colours[:4:2]
    assert [line.get_ydata()[0] for line in fit.lines] == [0, 7, 8, 0.5]
    assert set(fit.collections[1].get_paths()[0].vertices[:, 1]) == {-1, -2, 3, 4}
    assert (large.get_title("center"), len(large.lines)) == ("Cluster 1: 75% of tasks", 3)
    x, y = small.lines[0].get_data()
    np.testing.assert_array_equal(y, RegressionTasks("regression2", seed=3).curve("test", 1, x))


def test_the_command_replaces_its_own_picture_and_no_other(tmp_path):
    write_record(tmp_path / "a.json", fitted("$a_$", 1))
    command = ["report", str(tmp_path / "a.json"), f"--output={tmp_path / 'a.png'}"]
    assert main(command) == main(command) == 0
    assert Image.open(io.BytesIO((tmp_path / "a.png").read_bytes())).format == "PNG"
    Figure().savefig(tmp_path / "a.png")
    assert main(command) == 1


def test_different_metrics_are_refused():
    with pytest.raises(UserError, match="different metrics"):
        curve_plots.picture(load_runs({"a": fitted("maml", 1), "b": results([0, 1])}))
