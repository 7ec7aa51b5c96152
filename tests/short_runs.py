"""One short run for each kind of task. `stored/fe28fd3/scores.json` has what that commit scored."""

import pathlib

from tests import frozen_toys
from tests.toys import Planes, write_classes

STORED = pathlib.Path(__file__).parent / "stored"
_SHORT = {"validations": 1, "val_episodes": 6, "episodes": 6, "inner_steps": 1}


def curves(folder):
    budget = {"steps": 10, "cluster_steps": 10, "clusters": 3, "cluster_tasks": 30}
    return _SHORT | budget | {"hidden": (8,), "meta_batch": 8}


def mixture(folder):
    """The default recipe on two datasets, with the `shared` and `single` controls."""
    names = {"first": range(16), "second": range(100, 116)}
    datasets = [
        write_classes(folder / name, {f"c{i}": i for i in numbers}, range(4))
        for name, numbers in names.items()
    ]
    network = {"image_size": 8, "filters": 3, "depth": 2, "ways": 3, "shots": 2}
    budget = {"warm_steps": 6, "warm_batch": 64, "cluster_warm_steps": 4, "steps": 4}
    clusters = {"clusters": 2, "cluster_tasks": 20, "control": True, "checkpoint_every": 2}
    return _SHORT | network | budget | clusters | {"dataset": datasets}


def table(folder):
    columns = {"task_column": "shop", "target_column": "sales", "folds": 2}
    budget = {"steps": 10, "cluster_tasks": 30, "clusters": 2, "episodes": 40}
    budget |= {"table_format": 1, "cluster_lr": 2e-3}  # That commit's defaults.
    return {"validations": 1, "dataset": STORED / "tables_v1" / "shops.csv"} | columns | budget


def source(folder):
    budget = {"steps": 10, "clusters": 3, "cluster_tasks": 30, "meta_batch": 8, "control": True}
    return _SHORT | budget | {"dataset": Planes(), "hidden": (4,)}


def adapters(folder):
    """Adapters on the features alone, which were all that the commit had."""
    datasets = [frozen_toys.write_domain(folder, name) for name in ("red", "green")]
    network = {"network": frozen_toys.CHECKPOINT, "image_size": 8, "adapter_rank": 2}
    network |= {"adapted_blocks": 0}
    tasks = {"dataset": datasets, "ways": 3, "shots": 1, "queries": 3, "val_episodes": 32}
    clusters = {"clusters": 2, "cluster_tasks": 24, "cluster_steps": 4, "control": True}
    return _SHORT | network | tasks | clusters


RUNS = {make.__name__: make for make in (curves, mixture, table, source, adapters)}
