"""The accelerator check's verdicts, with small stages that go wrong in each way."""

import json

import numpy as np
import pytest

from experiments import accelerator_check as checker
from experiments.benchmarks.checked import stage

STAGES = """
import os, time
import numpy as np

def answer(*values):
    return {"answers": {"x": np.array(values)}, "tolerance": 0.01}

def reference(folder):
    assert os.environ["JAX_PLATFORMS"] == "cpu"
    yield from dict.fromkeys("ab", answer(3.0, 4.0)).items()

def on_device(folder):
    yield from dict.fromkeys("ab").items()
    yield "a", answer(3.0, 4.01)
    yield "b", eval(os.environ["SECOND"])

def timed(folder):
    yield "fast", {"step_seconds": 0.5}
"""


@pytest.mark.parametrize(
    ("second", "status", "verdict"),
    [
        ("answer(3.0, 4.0)", 0, "ok"),
        ("answer(3.0, 4.1)", 1, "wrong"),
        ("os._exit(9)", 1, "unfinished"),
    ],
)
@pytest.mark.slow
def test_the_file_is_written_whatever_a_part_does(tmp_path, monkeypatch, second, status, verdict):
    (tmp_path / "toy.py").write_text(STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SECOND", second)
    monkeypatch.setattr(checker, "CHECKS", {"toy": 1})
    monkeypatch.setattr(checker, "TIMINGS", {"toy:timed": 1})
    assert checker.check(tmp_path / "out.json", minutes=10) == status
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["passed"] == (status == 0) and report["checks"]["b"]["status"] == verdict
    assert report["checks"]["a"]["errors"] == {"x": pytest.approx(0.002)}
    assert report["timings"] == {"fast": {"status": "ok", "step_seconds": 0.5}}


def test_running_out_of_time_is_not_a_pass(tmp_path):
    assert checker.check(tmp_path / "out.json", minutes=0) == checker.UNFINISHED
    report = json.loads((tmp_path / "out.json").read_text())
    assert not report["passed"]
    assert {row["status"] for row in report["checks"].values()} == {"unfinished"}


@pytest.mark.parametrize("odd", [{"x": np.array([np.nan, 1])}, {"x": np.ones(1)}, {}])
def test_an_answer_that_cannot_be_compared_is_wrong(odd):
    row = checker.judge({"answers": odd, "tolerance": 1}, {"answers": {"x": np.ones(2)}})
    assert row["status"] == "wrong"
    json.dumps(row, allow_nan=False)


def test_a_part_that_raises_leaves_the_others():
    class Lowered:
        def compile(self, options):
            return "program"

    found = dict(stage.compiled({"bad": lambda: 1 / 0, "good": lambda: (Lowered(), "arguments")}))
    assert found["good"][:2] == ("program", "arguments")
    row = checker.judge(found["bad"], None)
    assert row["status"] == "error" and "ZeroDivisionError" in row["message"]
