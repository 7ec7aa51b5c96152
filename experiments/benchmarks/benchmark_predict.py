"""The memory of `tsa-jax predict` as its inputs grow tenfold, and what blocks cost in accuracy.

    python -m experiments.benchmarks.benchmark_predict
    python -m experiments.benchmarks.benchmark_predict --model=runs/cifar --dataset=cifar_fs

The first runs the command in fresh processes, and fails if the peak of resident memory grows by
more than a quarter. The second labels test images with the support whole and in blocks.
"""

import logging
import os
import pathlib
import sys
import tempfile

import numpy as np
from absl import app, flags

import tsa_jax
from experiments.benchmarks import processes
from tsa_jax.cli import runtime
from tsa_jax.io import model_file
from tsa_jax.pipeline import presets, trained
from tsa_jax.pipeline.predictor import load_predictor

_SIZE = flags.DEFINE_integer("image_size", 224, "The side of the images, for memory.")
_SUPPORT = flags.DEFINE_integer("support", 100, "The smaller number of support images.")
_QUERIES = flags.DEFINE_integer("queries", 200, "The smaller number of queries.")
_CASES = flags.DEFINE_list("cases", ["support", "frozen", "queries", "transductive"], "What grows.")
_MODEL = flags.DEFINE_string("model", None, "A run or an exported model, for accuracy.")
_DATASET = flags.DEFINE_string("dataset", "cifar_fs", "Its data, with 150 images a class.")
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "Where named datasets are.")
_EPISODES = flags.DEFINE_integer("episodes", 20, "Tasks, for accuracy.")
_WAYS, _SHOTS, _ASKED, _BLOCK = 5, 100, 50, 40
_MOST_GROWTH = 1.25


def _untrained_model(path: pathlib.Path, frozen_blocks: int) -> pathlib.Path:
    """MAML on conv4. Its weights make no difference to memory."""
    data = processes.write_patterns(path.with_name("data"), examples=2)
    settings = {"method": "maml", "preset": "paper", "queries": 1, "inner_steps": 1}
    settings |= {"dataset": data, "image_size": _SIZE.value, "frozen_blocks": frozen_blocks}
    plan, kind = presets.resolve(settings)
    params = tsa_jax.initialize(plan.base, kind.tasks(plan.config))
    model_file.write_model(path, model_file.as_stored(params, trained.describe(plan, kind)))
    return path


def _peak(model: pathlib.Path, support: int, queries: int, mode: str) -> float:
    """The command's peak resident memory, in GB."""
    known, new = (
        processes.write_patterns(model.with_name(str(count)), _WAYS, count // _WAYS)
        for count in (support, queries)
    )
    arguments = ["predict", f"--model={model}", f"--support={known}", f"--bn_mode={mode}", str(new)]
    # A program from the cache would spare only the later runs the memory of compiling.
    fresh = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with processes.start(arguments, log := model.with_name("log"), env=fresh) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    seconds = usage.ru_utime + usage.ru_stime
    print(
        f"| {model.name} | {support:,} | {queries:,} | {mode} | {peak:.2f} | {seconds:.0f} |",
        flush=True,
    )
    return peak


def _memory() -> None:
    print("| Adapting | Support | Queries | `bn_mode` | Peak, GB | CPU, s |\n" + "|---" * 6 + "|")
    growth = []
    with tempfile.TemporaryDirectory() as folder:
        for case in _CASES.value:
            name, frozen = ("The last block", 3) if case == "frozen" else ("Everything", 0)
            model = _untrained_model(pathlib.Path(folder, name), frozen)
            if case in ("support", "frozen"):  # The smaller number fills a block, too.
                count = _SUPPORT.value * (3 if frozen else 1)
                sizes = [(n * count, 20, "support") for n in (1, 10)]
            else:
                mode = "transductive" if case == "transductive" else "support"
                sizes = [(20, n * _QUERIES.value, mode) for n in (1, 10)]
            small, large = (_peak(model, *size) for size in sizes)
            growth.append(large / small)
    print("Growth:", ", ".join(f"{ratio:.2f}" for ratio in growth))
    if max(growth) > _MOST_GROWTH:
        sys.exit(f"The peak grew by more than {_MOST_GROWTH} times.")


def _accuracy(path: str) -> None:
    logging.getLogger("tsa_jax").setLevel(logging.ERROR)
    data = tsa_jax.data.load_dataset(_DATASET.value, data_dir=_DATA_DIR.value)[0]
    predictor, rng, scores = load_predictor(path), np.random.default_rng(0), []
    for _ in range(_EPISODES.value):
        names = rng.choice(data.classes("test"), _WAYS, replace=False).tolist()
        images = {name: rng.permutation(data.images("test", name)) for name in names}
        asked = np.concatenate([x[_SHOTS : _SHOTS + _ASKED] for x in images.values()])
        found = (
            predictor.predict({k: x[:shots] for k, x in images.items()}, asked, block_size=block)
            for shots, block in ((_SHOTS, 10**4), (_SHOTS, _BLOCK), (_BLOCK // _WAYS, _BLOCK))
        )
        scores.append([100 * np.mean(x.labels == np.repeat(names, _ASKED)) for x in found])
    whole, blocks, one = np.transpose(scores)
    rows = {"Whole": whole, "In blocks": blocks, "One block": one, "Blocks - whole": blocks - whole}
    for name, values in rows.items():
        print("{:16}{:.2f} ± {:.2f}".format(name, *tsa_jax.estimate(values)))


def main(_: list[str]) -> None:
    runtime.prepare(spread=False)
    if _MODEL.value:
        _accuracy(_MODEL.value)
    else:
        _memory()


if __name__ == "__main__":
    app.run(main)
