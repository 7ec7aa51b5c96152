"""Results of runs that differ only in seed, as one record of their means."""

from collections.abc import Mapping, Sequence

from tsa_jax.core.errors import UserError
from tsa_jax.io.results import Record
from tsa_jax.report.seed_intervals import mean_of_seeds, share_tasks

_HEADING = (
    *("format_version", "method", "metric", "maximize", "task", "bn_mode", "split"),
    *("episodes", "devices", "processes", "backend", "versions", "frozen", "unused"),
)
# These settings do not affect a score: where files are, and how the work is divided.
_INCIDENTAL = ("seed", "data_dir", "checkpoint_every", "remat", "task_chunk", "allow_edits")
# Each seed may start from a different earlier run, so only whether it had one is compared.
_EARLIER_RUNS = ("warm_from", "init_from")


def seed_of(results: Record) -> int | None:
    """The training seed, which `evaluate --seed` does not change."""
    return results.get("training_seed", results["config"].get("seed"))


def settings_of(results: Record) -> Record:
    """The settings that determine a score, except the seed."""
    config = {k: v for k, v in results["config"].items() if k not in _INCIDENTAL}
    config |= {name: bool(config[name]) for name in _EARLIER_RUNS if name in config}
    if "controls" in config:  # Further controls are scores of their own, which a seed may lack.
        config["controls"] = config["controls"][:1]
    return config | {key: results[key] for key in ("method", "metric", "split")}


def differences(records: Sequence[Record]) -> list[str]:
    """The names of the settings that differ among the records, and that some record uses."""
    first, *others = each = [settings_of(results) for results in records]
    names = dict.fromkeys(name for settings in each for name in settings)
    listed = [set(results["unused"]) for results in records if "unused" in results]
    unused = set.intersection(*listed) if listed else set()
    return [
        name
        for name in names
        if name not in unused and any(x.get(name) != first.get(name) for x in others)
    ]


def combine(records: Sequence[Record]) -> Record:
    """One record for the seeds, which holds each seed's own under `seeds`.

    Every estimate that all of them have becomes the mean of their values, with an interval that
    covers both tasks and seeds. A single seed has no such interval: its `ci95` is None.
    """
    seeds = {str(seed_of(results)): results for results in records}
    if len(seeds) < len(records):
        raise UserError("Two of these runs have the same seed, so they are not separate trials.")
    if names := differences(records):
        raise UserError(f"These runs differ in more than their seed: in {', '.join(names)}.")
    first = records[0]
    config = {name: value for name, value in first["config"].items() if name != "seed"}
    heading = {key: first[key] for key in _HEADING if key in first}
    return heading | _estimates(records, share_tasks(records)) | {"config": config, "seeds": seeds}


def interval_key(key: str) -> str:
    """The key of the interval that goes with the estimate under `key`."""
    return "ci95" if key == "mean" else f"{key}_ci95"


def _estimates(parts: Sequence[Record], same_tasks: bool) -> Record:
    found: Record = {}
    for key, value in parts[0].items():
        if not all(key in part for part in parts):
            continue
        values = [part[key] for part in parts]
        if isinstance(value, Mapping):
            found |= {key: inner} if (inner := _estimates(values, same_tasks)) else {}
        elif key == "kind" and "difference" in parts[0] and len(set(values)) == 1:
            # A control keeps its kind, if every seed has the same one.
            found[key] = value
        elif isinstance(value, float | int) and interval_key(key) in parts[0]:
            intervals = [part[interval_key(key)] for part in parts]
            found[key], found[interval_key(key)] = mean_of_seeds(values, intervals, same_tasks)
    return found


def each_seed(results: Record) -> dict[str, Record]:
    """The single-run records in `results`, by seed. A single run gives a dict of one."""
    return results["seeds"] if "seeds" in results else {str(seed_of(results)): results}


def first_seed(results: Record) -> Record:
    """A single run's record, for what is not combined across seeds."""
    return next(iter(each_seed(results).values()))
