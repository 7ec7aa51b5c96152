"""`--seeds`: an ordinary run for each seed, in turn, on programs that are compiled once."""

import contextlib
import logging
import os
import pathlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tsa_jax.core import interrupts, parallel
from tsa_jax.core.config import SETTINGS
from tsa_jax.core.errors import UserError
from tsa_jax.core.settings import Setting, as_text
from tsa_jax.io import seed_folders
from tsa_jax.io import workdir as files
from tsa_jax.io.files import as_path, full_name, write_atomically
from tsa_jax.io.results import RESULTS, Record, read_record, write_record
from tsa_jax.pipeline import resuming, scoring
from tsa_jax.pipeline.phase import Run
from tsa_jax.pipeline.request import Request

_Path = str | os.PathLike[str]
SEEDS = Setting(
    "seeds",
    (0,),
    "As 3,4,5: a run for each seed in WORKDIR/seed_N, and their mean.",
    most=SETTINGS["seed"].most,
)
_REUSED = ("init_from", "warm_from")
_log = logging.getLogger(__name__)


def run_each(
    workdir: _Path,
    seeds: Any,
    request: Request,
    prepare: Callable[[Request, _Path, _Path], Run],
    execute: Callable[[Run, Request, int], Record],
) -> Record:
    """Trains or resumes each seed, and writes their combined results.

    Args:
        prepare: `(request, workdir, run whose defaults to keep) -> run`. It writes nothing.
        execute: Trains and tests that run, and says first how long so many runs would take.
    """
    seeds, path = _checked(seeds), as_path(workdir)
    if "seed" in request.given:
        _log.warning("--seeds takes the place of --seed.")
    folders = {seed: path / seed_folders.folder_name(seed) for seed in seeds}
    requests = {seed: _for_seed(request, folder, seed) for seed, folder in folders.items()}
    for flag in _REUSED:
        sources = {one.given.get(flag) for one in requests.values()}
        if request.given.get(flag) and len(sources) < len(seeds):
            _log.warning("All seeds share the run of --%s, so intervals leave out its seed.", flag)
    found: list[Record] = []
    last: Run | None = None
    with contextlib.ExitStack() as stack:
        for seed, folder in folders.items():
            started = parallel.from_leader(lambda: _started_seeds(path))
            _log.info("\nSeed %d (%d of %d): %s", seed, len(found) + 1, len(seeds), folder)
            sibling = as_path(started[min(started)]) if started and seed not in started else None
            run = prepare(requests[seed], folder, sibling or folder)
            if sibling:
                parallel.from_leader(
                    partial(resuming.refuse_unless_same_but_seed, sibling, run.about, run.plan)
                )
            if last is None:  # One block for all, so that a signal between two seeds is not lost.
                stack.enter_context(interrupts.deferred())
            else:
                run = run._replace(plan=last.plan.for_seed(run.plan))
            found.append(execute(run, requests[seed], 0 if found else len(seeds)))
            last = run
        results = _combined(found)
        parallel.from_leader(lambda: _write_combined(path, results))
    return results


def prepare_first(
    workdir: _Path, seeds: Any, request: Request, prepare: Callable[[Request, _Path, _Path], Run]
) -> tuple[Run, int]:
    """The run of the first seed, and the number of seeds. Nothing is written."""
    seeds = _checked(seeds)
    folder = as_path(workdir) / seed_folders.folder_name(seeds[0])
    return prepare(_for_seed(request, folder, seeds[0]), folder, folder), len(seeds)


def _checked(value: Any) -> tuple[int, ...]:
    seeds = SEEDS.check(value)
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"--seeds takes different numbers, as in 3,4,5. Got {as_text(seeds)!r}.")
    return seeds


def single_run_request(request: Request, workdir: _Path) -> Request:
    """The request of a run without `--seeds`, which cannot go into a workdir of seeds."""
    if seeds := parallel.from_leader(lambda: list(seed_folders.find(workdir))):
        raise UserError(
            f"{workdir} holds several seeds. Give --seeds={as_text(seeds)}, or a new --workdir."
        )
    return _for_seed(request, as_path(workdir), request.given.get("seed"))


def _for_seed(request: Request, folder: pathlib.Path, seed: int | None) -> Request:
    """The request with this seed, if any. A reused workdir of seeds gives its run of that seed."""

    def source(flag: str) -> str:
        named = request.given[flag]
        if (folder / files.SETTINGS).exists():  # A run that has started no longer needs its source.
            kept = files.read_settings(folder)["config"].get(flag)
            if (
                kept
                and not as_path(named).exists()
                and str(as_path(kept).parent) == full_name(named)
            ):
                return kept
        if not (runs := seed_folders.find(named)):
            return named
        if seed is not None and seed not in runs:
            raise UserError(f"--{flag}: {named} has seeds {as_text(list(runs))}, and not {seed}.")
        return str(seed_folders.one_run(named) if seed is None else runs[seed])

    given = request.given | ({} if seed is None else {"seed": seed})
    given |= {
        flag: parallel.from_leader(partial(source, flag)) for flag in _REUSED if given.get(flag)
    }
    return request._replace(given=given)


def _started_seeds(path: pathlib.Path) -> dict[int, str]:
    """The seeds that hold work. Refuses a `path` that holds anything else which could be lost."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--workdir must be a directory, and {path} is a file.")
    if (path / files.SETTINGS).exists():
        raise UserError(f"{path} holds a single run. Give --seeds a new --workdir.")
    runs = seed_folders.find(path)
    for name in (RESULTS, files.PICTURE):
        if (path / name).exists() and not (runs and _has_combined_results(path)):
            raise UserError(
                f"{path} is not a workdir of seeds, and its {name} would be overwritten. "
                "Use an empty or new --workdir."
            )
    return {seed: str(folder) for seed, folder in runs.items() if files.holds_work(folder)}


def _has_combined_results(path: pathlib.Path) -> bool:
    return (path / RESULTS).exists() and "seeds" in read_record(path / RESULTS)


def _combined(found: list[Record]) -> Record:
    from tsa_jax.report import across_seeds  # That package loads matplotlib.

    return across_seeds.combine(found)


def _write_combined(path: pathlib.Path, results: Record) -> None:
    from tsa_jax.report.curve_plots import overview

    write_record(path / RESULTS, results)
    write_atomically(path / files.PICTURE, overview(results))
    if others := [seed for seed in seed_folders.find(path) if str(seed) not in results["seeds"]]:
        _log.warning(
            "%s also holds seeds %s, which these results leave out.", path, as_text(others)
        )


def evaluate(path: _Path, changes: Mapping[str, Any], split: str) -> Record:
    """`run_evaluation`; of every seed together, if `path` holds seeds."""

    def runs() -> list[tuple[str, int]]:
        folders = seed_folders.find(path).values()
        return [(str(x), files.open_model(x).about["config"]["seed"]) for x in folders or [path]]

    found = []
    for folder, seed in parallel.from_leader(runs):
        results = scoring.run_evaluation(folder, changes, split)
        found.append(
            results | ({} if results["config"]["seed"] == seed else {"training_seed": seed})
        )
    return found[0] if folder == str(path) else _combined(found)
