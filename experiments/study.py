"""What the paper's experiments share: their flags, their runs, and where the tables go.

A run lives in `WORKDIR/DATASET/SETTING/VARIANT`, whichever experiment asks for it. So every
experiment resumes, and picks up the runs that another has finished.
"""

import logging
import math
import pathlib
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from absl import flags

from tsa_jax.cli import flags as cli_flags
from tsa_jax.cli import runtime
from tsa_jax.cli.main import set_up_messages
from tsa_jax.core import parallel
from tsa_jax.core.config import SETTINGS, ClusterSettings, Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.interrupts import Interrupted
from tsa_jax.core.settings import as_text, settings_of
from tsa_jax.io.files import as_path, write_atomically
from tsa_jax.io.results import Record, read_record, write_record
from tsa_jax.pipeline import duration, presets, scoring
from tsa_jax.pipeline.run import run as run_training
from tsa_jax.pipeline.unused import Unused, refuse_unused, unused_settings
from tsa_jax.report import tables, write_report
from tsa_jax.report.markup import Table

ALL_SETTINGS = "5x1,5x5,10x1,10x5"
MISSING = "n/a"
_PLANNED = ("method", "tsa", "ways", "shots", "init_from", "warm_from")
_log = logging.getLogger("tsa_jax.experiments")


class Setting(NamedTuple):
    ways: int
    shots: int

    def __str__(self) -> str:
        return f"{self.ways}-way {self.shots}-shot"


class Job(NamedTuple):
    """A run to make: its directory, the flags it is given, and what they resolve to."""

    path: pathlib.Path
    given: dict[str, Any]
    config: Config


class Study:
    """Plans runs, trains them, and publishes tables about them.

    Args:
        scale: The share of the training budget to spend.
        overrides: `train` settings for every run that reads them. They are not scaled.
    """

    def __init__(
        self, workdir: str, scale: float, overrides: Mapping[str, Any], dry_run: bool = False
    ) -> None:
        if not 0 < scale < math.inf:
            raise UserError(f"--scale must be above 0, where 1 is the whole budget. Got {scale}.")
        self.scale, self.overrides, self.dry_run = scale, dict(overrides), dry_run
        self.dataset = "+".join(pathlib.PurePath(spec).name for spec in overrides["dataset"])
        self.folder = as_path(workdir).absolute()
        self.folder /= re.sub(r"[^\w+-]", "_", self.dataset)
        self.jobs: dict[pathlib.Path, Job] = {}
        self._unused: dict[pathlib.Path, Unused] = {}

    def plan(self, method: str, setting: Setting, variant: str = "", **changes: Any) -> Job:
        """Adds a run. TSA takes its first phase from the run of its base method."""
        given = {"preset": "paper", **self.overrides, "method": method, **setting._asdict()}
        base = method.removeprefix("tsa_")
        if base == method:
            given = {
                name: value
                for name, value in given.items()
                if name not in settings_of(ClusterSettings)
            }
        else:
            given.setdefault("control", True)
        given |= changes
        given = scaled(presets.resolve(given)[0].config, self.scale) | given
        plan, data = presets.resolve(given)
        unused = unused_settings(plan, type(data))  # They may be meant for another of the runs.
        given = {name: value for name, value in given.items() if name not in unused}
        config = presets.resolve(given)[0].config
        if base != method:
            given["init_from"] = str(self.plan(base, setting).path)
        path = self.folder / f"{setting.ways}way{setting.shots}shot" / (variant or method)
        self._unused.setdefault(path, unused)
        return self.jobs.setdefault(path, Job(path, given, config))

    def train(self) -> None:
        """Trains or resumes every planned run. A dry run prints their commands, and exits."""
        first, *others = self._unused.values()
        by_all = {name: text for name, text in first.items() if all(name in x for x in others)}
        refuse_unused(self.overrides, by_all, lambda: [job.config for job in self.jobs.values()])
        if self.dry_run:
            print(*map(command, self.jobs.values()), sep="\n", flush=True)
            self._tell_times()
            raise SystemExit(0)
        for number, job in enumerate(self.jobs.values(), 1):
            _log.info("\nRun %d of %d: %s", number, len(self.jobs), job.path)
            run_training(job.path, **job.given)
            jax.clear_caches()

    def _tell_times(self) -> None:
        total = 0.0
        for job in self.jobs.values():
            # The run that a TSA run starts from may not exist yet, and is timed by itself.
            given = {name: value for name, value in job.given.items() if name != "init_from"}
            seconds = run_training(job.path / "trial", dry_run=True, **given)["estimated_seconds"]
            if "init_from" in job.given:
                seconds = {k: v for k, v in seconds.items() if k not in ("warm_start", "meta")}
            _log.info("%s: %s.", job.path, duration.describe(seconds))
            total += sum(seconds.values())
            jax.clear_caches()
        _log.info("In all, about %s on this machine.", duration.in_words(total))

    def results(self, job: Job, **changes: Any) -> Record:
        """A trained run's test results; with `changes`, such as `bn_mode`, it is scored again."""
        changes = {k: v for k, v in changes.items() if k not in self._unused[job.path]}
        changes = {k: v for k, v in sorted(changes.items()) if v != getattr(job.config, k)}
        name = "-".join(["results", *(f"{k}={v}" for k, v in changes.items())])
        return kept(job.path / f"{name}.json", lambda: scoring.run_evaluation(job.path, changes))

    def publish(
        self, name: str, title: str, parts: Mapping[str, Table], picture: bytes | None = None
    ) -> None:
        """Prints the tables, and saves them with the picture and a report on the runs."""
        if not parallel.is_leader():
            return
        changed = " ".join(_flags({k: v for k, v in self.overrides.items() if k != "data_dir"}))
        blocks = [f"# {title}", f"`--scale={self.scale:g} {changed}`"]
        for caption, table in parts.items():
            blocks += [f"## {caption}", table.markdown()]
        blocks.append(
            "Ours: means over test episodes with 95% intervals, from one seed. Published: Zhou et "
            f"al. (2021), at their full budget; {MISSING} where none is on file for that case."
        )
        text, stem = "\n\n".join(blocks) + "\n", self.folder / name
        write_atomically(f"{stem}.md", text)
        write_atomically(f"{stem}.tex", "".join(f"{t.latex()}\n\n" for t in parts.values()))
        if picture:
            write_atomically(f"{stem}.png", picture)
        print(f"\n{text}", flush=True)
        write_report([str(path) for path in self.jobs], f"{stem}.html")
        print(f"Saved {stem}.{{md,tex,html{',png' if picture else ''}}}")


def scaled(config: Config, scale: float) -> dict[str, int]:
    """The budget of `config` times `scale`. Test episodes are kept, and so are the intervals."""
    # Validation costs how often times how many episodes, so each takes the square root.
    root = math.sqrt(scale)
    rules = {"steps": (scale, 1), "warm_steps": (scale, 1)}
    rules |= {"validations": (root, 1), "val_episodes": (root, 10)}
    if config.clustered:
        rules |= {"cluster_steps": (scale, 1), "cluster_tasks": (scale, 100)}
        rules |= {"cluster_warm_steps": (scale, 1)}
    return {
        name: max(round(full * factor), min(least, full))
        for name, (factor, least) in rules.items()
        if (full := getattr(config, name))
    }


def _flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={as_text(value)}" for name, value in settings.items()]


def command(job: Job) -> str:
    """The command that trains one run."""
    return shlex.join(["tsa-jax", "train", f"--workdir={job.path}", *_flags(job.given)])


def kept(path: pathlib.Path, make: Callable[[], Record]) -> Record:
    """The record in `path`, which is made the first time."""
    record = parallel.from_leader(lambda: read_record(path) if path.exists() else None)
    if record is None:
        record = make()
        parallel.from_leader(lambda: write_record(path, record))
    return record


def cell(results: Record, domain: str | None = None, *, control: bool = False) -> str:
    """The score of a run or its control, on one domain or all."""
    part = results.get("control") if control else results
    if part is None:
        return MISSING
    part = part["by_domain"][domain] if domain else part
    return tables.score(results["metric"], part["mean"], part["ci95"])


def gain(results: Record, other: Record | None) -> str:
    """The paired difference of a run over another."""
    found = other and tables.paired_difference(results, other)
    return tables.score(results["metric"], *found, signed=True) if found else MISSING


def control_of(results: Record) -> Record | None:
    """A run's control, in the shape of a run."""
    return results | results["control"] if "control" in results else None


def parse_settings(texts: Sequence[str]) -> list[Setting]:
    """`["5x1"]` -> `[Setting(5, 1)]`."""
    matches = [re.fullmatch(r"(\d+)x(\d+)", text.strip()) for text in texts]
    if not matches or not all(matches):
        raise UserError(f"--settings takes WAYSxSHOTS, as in 5x1,10x5. Got {','.join(texts)!r}.")
    return list(dict.fromkeys(Setting(int(m[1]), int(m[2])) for m in matches if m))


def define_flags(settings: str) -> flags.FlagValues:
    """The flags of every experiment. A command adds its own."""
    values = flags.FlagValues()
    where: Any = {"flag_values": values}
    flags.DEFINE_string("workdir", "runs/paper", "Holds the runs of every experiment.", **where)
    flags.DEFINE_float("scale", 1.0, "The share of the training budget to spend.", **where)
    flags.DEFINE_list("settings", settings, "Ways x shots of each setting.", **where)
    flags.DEFINE_boolean(
        "dry_run", False, "Print the train commands and their times, and run none.", **where
    )
    return values


def main(
    run: Callable[[Study, list[Setting], flags.FlagValues], None],
    values: flags.FlagValues,
    dataset: str,
) -> None:
    """Reads the command line and calls `run`. Mistakes end in a short message."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(sys.modules[run.__module__].__doc__)
        for flag in (values[name] for name in values):
            print(f"  --{flag.name:15}{flag.help} Default: {flag.default_as_str}.")
        print("\nOther flags of `tsa-jax train` go to every run that reads them.")
        print(f"--dataset is {dataset} if unset.")
        return
    cli_flags.define_settings(values, [name for name in SETTINGS if name not in _PLANNED])
    runtime.define_flags(values)
    set_up_messages()
    try:
        if rest := cli_flags.parse(values, sys.argv[1:]):
            raise UserError(f"Unexpected argument {rest[0]!r}. Flags are written --name=value.")
        overrides = {"dataset": (dataset,), **cli_flags.given_settings(values)}
        study = Study(values.workdir, values.scale, overrides, values.dry_run)
        settings = parse_settings(values.settings)
        runtime.start(values)
        run(study, settings, values)
    except (UserError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
    except (Interrupted, KeyboardInterrupt) as stop:
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        raise SystemExit(128 + getattr(stop, "signal", 2)) from None
