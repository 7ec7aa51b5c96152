"""A whole TSA run on all the devices, and the same run resumed from a checkpoint."""

import json
import pathlib
import shutil
from typing import Any

import jax
import numpy as np

import tsa_jax
from experiments.benchmarks import processes
from experiments.benchmarks.checked import stage
from tsa_jax.io import workdir
from tsa_jax.io.results import RESULTS

_TOLERANCE = 0.05
_SETTINGS: dict[str, Any] = {
    **{"image_size": 8, "filters": 4, "depth": 1, "ways": 3, "shots": 2, "queries": 2},
    **{"warm_steps": 4, "warm_batch": 32, "cluster_warm_steps": 0, "inner_steps": 1},
    **{"steps": 4, "clusters": 2, "cluster_tasks": 16, "cluster_steps": 4, "gather": 1},
    **{"episodes": 8, "val_episodes": 8, "validations": 1, "checkpoint_every": 2},
    **{"control": False, "fall_back": False},
}


def _run(folder: pathlib.Path, name: str) -> dict[str, Any]:
    """What the run learned: its losses, its warm start, and what its last phase changed."""
    path = folder / name
    with jax.default_matmul_precision("highest"):
        tsa_jax.run(path, dataset=str(folder / "patterns"), **_SETTINGS)
    lines = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())

    def weights(file: str) -> np.ndarray:
        arrays = workdir.open_model(path, file).arrays
        return np.concatenate([np.ravel(arrays[key]) for key in sorted(arrays)])

    answers = {
        "losses": np.array([line["loss"] for line in lines if "loss" in line]),
        "warm_start": weights(workdir.WARM_START),
        "last_phase": weights(workdir.MODEL) - weights(workdir.CLUSTER_STARTS),
    }
    return {"answers": answers, "tolerance": _TOLERANCE}


def _resume(folder: pathlib.Path) -> dict[str, Any]:
    """Takes a copy of the run back to what a kill in its last phase leaves, and goes on."""
    path = shutil.copytree(folder / "run", folder / "resumed")
    shutil.rmtree(path / "checkpoints/tsa/4")
    for file in (workdir.MODEL, RESULTS):
        (path / file).unlink()
    mark = path / "checkpoints/tsa/2/commit_success.txt"
    saved, found = mark.stat().st_mtime_ns, _run(folder, "resumed")
    if mark.stat().st_mtime_ns != saved:
        raise RuntimeError("The phase started again, and not from its checkpoint.")
    return found


def on_device(folder: pathlib.Path) -> stage.Results:
    """Both runs."""
    yield from {"run": None, "run/resumed": None}.items()
    processes.write_patterns(folder / "patterns")
    yield "run", stage.attempt(_run, folder, "run")
    yield "run/resumed", stage.attempt(_resume, folder)


def reference(folder: pathlib.Path) -> stage.Results:
    """The undisturbed run, which both must equal."""
    processes.write_patterns(folder / "patterns")
    yield from dict.fromkeys(("run", "run/resumed"), _run(folder, "run")).items()
