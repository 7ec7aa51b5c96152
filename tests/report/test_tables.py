import pytest
from scipy import stats

from tests.report.helpers import results, tsa_results
from tsa_jax.report import tables
from tsa_jax.report.markup import Table
from tsa_jax.report.runs import Run

LOW, HIGH = [0.2, 0.5, 0.8, 0.4], [0.3, 0.6, 0.9, 0.6]


def paired(*contents):
    return tables.paired_table([Run(str(i), c, {}) for i, c in enumerate(contents)]).rows


def test_a_paired_difference_has_scipys_interval():
    mean, ci95 = tables.paired_difference(results(HIGH), results(LOW))
    expected = stats.ttest_rel(HIGH, LOW).confidence_interval()
    assert (mean - ci95, mean + ci95) == pytest.approx(expected)


def test_the_better_run_depends_on_the_metric():
    assert paired(results(LOW), results(HIGH)) == [
        ["1", "0", "Accuracy, points", "4", "+12.50 ± 7.96", "A"]
    ]
    assert paired(results(LOW, metric="mse"), results(HIGH, metric="mse"))[0][-1] == "B"
    assert paired(results(LOW), results(HIGH[::-1]))[0][-1] == "Unresolved"


def test_runs_on_different_or_unknown_episodes_are_not_paired():
    assert not paired(results(LOW), results(HIGH, episode_set="another"))
    assert not paired(results(LOW), results(HIGH[:3]))
    assert not paired(results(LOW, episode_set=None), results(HIGH, episode_set=None))


def test_many_runs_are_each_compared_with_the_first():
    assert len(paired(*[results(LOW)] * 4)) == 6
    assert [row[:2] for row in paired(*[results(LOW)] * 5)] == [[a, "0"] for a in "1234"]


def test_a_control_gets_its_own_row_with_the_same_budget():
    content = tsa_results()
    ours, control = tables.results_table([Run("run", content, {})]).rows
    assert (ours[1], control[1]) == ("TSA-MAML", "MAML control")
    assert ours[2:-1] == control[2:-1]
    assert ours[2:-1] == ["birds + fungi", "5-way 1-shot", "support", "60 + 40", "40 test"]
    assert control[-1].startswith(f"{100 * content['control']['mean']:.2f} ± ")


def test_small_errors_keep_their_digits():
    assert tables.score("mse", 0.00123, 0.000045) == "0.001230 ± 0.000045"
    assert tables.score("accuracy", -0.01, None, signed=True) == "−1.00"


def test_names_stay_text_in_every_format():
    table = Table(["Run", "%"], [["[a](b)|<i>\n_c_ d_e $1 & \\", "1 ± 2"]], numbers=1)
    assert table.markdown().splitlines()[1:] == [
        "|---|--:|",
        r"| \[a\](b)\|\<i\> \_c\_ d_e \$1 \& \\ | 1 ± 2 |",
    ]
    assert table.latex().splitlines()[2:5] == [
        r"Run & \% \\",
        r"\midrule",
        r"{[}a](b)\textbar{}\textless{}i\textgreater{} \_c\_ d\_e \$1 \& \textbackslash{}"
        r" & 1 $\pm$ 2 \\",
    ]
    assert "&lt;i&gt;" in table.html() and "<i>" not in table.html()
