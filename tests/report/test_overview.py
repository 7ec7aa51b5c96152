import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

from tests.report.helpers import results, tsa_results
from tsa_jax.report import canvas, plots, score_plots
from tsa_jax.report.across_seeds import combine


def drawn(panel):
    panel(axes := Figure().subplots())
    return axes


def hues(axes):
    """The colours of a panel's data that are not black, white or grey."""
    axes.figure.draw_without_rendering()
    found = [line.get_color() for line in axes.lines]
    found += [colour for part in axes.collections for colour in part.get_facecolor()]
    return {to_hex(colour).upper() for colour in found if np.ptp(to_rgb(colour)) > 0.01}


def test_the_title_states_the_task_and_what_the_intervals_count():
    one, other = tsa_results(), tsa_results()
    one["config"]["seed"], other["config"]["seed"] = 3, 4
    assert plots.title("TSA", one) == [
        "TSA on birds, fungi: 5-way 1-shot, inductive (bn_mode=support)",
        "Means of 20 test episodes a domain, with 95% intervals.",
    ]
    note = plots.title("TSA", combine([one, other]), "Clusters")[1]
    assert "intervals over both. Clusters are those of seed 3." in note


def test_scores_stand_beside_chance_and_differences_beside_zero():
    found = tsa_results()
    scores, gaps = map(drawn, plots.score_panels(found).values())
    assert {x for line in scores.lines if line.get_ls() == "--" for x in line.get_xdata()} == {20}
    parts = [found["control"], *found["control"]["by_domain"].values()]
    shown = [line.get_xdata()[0] for line in gaps.lines]
    assert shown == pytest.approx([100 * part["difference"] for part in parts] + [0])
    assert gaps.get_xlim()[0] <= 0


def test_chance_follows_the_task():
    assert score_plots.reference_levels(results([0, 1], task="2 to 4-way 1-shot")) == {
        "Chance": pytest.approx(13 / 36)
    }
    assert score_plots.reference_levels(results([0, 1], task="10-row classification")) == {}
    assert score_plots.reference_levels(results([0, 1], metric="auc")) == {"Chance": 0.5}
    lines = results(np.zeros(6000), metric="mse", domains=("sinusoid", "linear"))
    lines["config"] |= {"dataset": ["regression2"], "shots": 5, "queries": 15, "seed": 0}
    spread = 3 * 100 / 12 + 0.09  # E[slope²] Var[x], and the noise. A mean of five adds a fifth.
    expected = {score_plots.GUESS: 1.2 * spread, score_plots.NOISE: 0.09}
    assert score_plots.reference_levels(lines, "linear") == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("count", [3, 12])
def test_no_colour_has_two_meanings(count):
    found = tsa_results(tuple(f"domain {i}" for i in range(count)))
    found["baselines"] = {"frozen": found["control"], "wide_control": found["control"]}
    panels = plots.score_panels(found) | plots.cluster_panels(found)
    scores, gaps, usage, signatures = (hues(drawn(panel)) for panel in panels.values())
    assert len(scores) == 4 and not gaps and not usage and not scores & signatures
    assert len(signatures) == (count if count <= len(canvas.GROUP_COLOURS) else 0)
