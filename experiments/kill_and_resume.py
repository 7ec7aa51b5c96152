"""Kills a run at random moments, resumes it each time, and checks that nothing changed.

    python -m experiments.kill_and_resume --kills=20
    python -m experiments.kill_and_resume --kills=9 --hosts=2 --bucket --late=180

The run is small but has every phase. Each kill is a SIGKILL, a random time after a phase has begun
or, if it trains, saved: one in every phase, and the rest in randomly drawn ones. Several hosts are
killed in turn, and the others must exit by themselves. The models, the log and the results must
equal those of an undisturbed run on a disk, bit for bit.
"""

import contextlib
import os
import pathlib
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from absl import app, flags

from experiments import emulated_bucket
from experiments.benchmarks import processes
from tsa_jax.io.files import as_path

_KILLS = flags.DEFINE_integer("kills", 20, "How many times to kill the run.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the moments.")
_HOSTS = flags.DEFINE_integer("hosts", 1, "Processes, joined over loopback.", lower_bound=1)
_BUCKET = flags.DEFINE_boolean("bucket", False, "Keep the workdir in an emulated bucket.")
_LATE = flags.DEFINE_float(
    "late", 0, "After the kills, the last host starts this many seconds late, and then takes as "
    "long again to open its data.", lower_bound=0,
)  # fmt: skip

_SETTINGS = (
    "--image_size=8 --filters=4 --depth=1 --ways=3 --shots=2 --queries=2 --clusters=2 --control "
    "--warm_steps=200 --warm_batch=32 --steps=200 --cluster_steps=200 --cluster_tasks=1200 "
    "--episodes=600 --val_episodes=20 --checkpoint_every=40 --cluster_warm_steps=200 "
    "--inner_steps=1 --validations=2"
)
# The title of each phase's progress bar, and its folders of checkpoints.
_SAVED_IN = {
    "Warm start": "warm_start",
    "Training maml": "meta",
    "Clustering: signatures": "",
    "Clustering: group means": "",
    "Warming tsa_maml": "tsa_warm*",
    "Training tsa_maml": "tsa",
    "Warming control": "control_warm*",
    "Training control": "control",
    "Scoring": "",
}
_PHASES = tuple(_SAVED_IN)


class Trial:
    """Runs of one command, with the data and logs in `folder`."""

    def __init__(self, folder: pathlib.Path, hosts: int) -> None:
        self.data = processes.write_patterns(folder / "patterns")
        self.logs = [folder / f"log{i}" for i in range(hosts)]

    @contextlib.contextmanager
    def started(
        self, workdir: pathlib.Path, late: float = 0
    ) -> Iterator[list[subprocess.Popen[bytes]]]:
        command = ["train", f"--workdir={workdir}", f"--dataset={self.data}", *_SETTINGS.split()]
        command += ["--cpu_devices=1"] * (len(self.logs) > 1)
        hosts = []
        try:
            for joining, log in zip(processes.as_hosts(len(self.logs)), self.logs, strict=True):
                delay = late * (log == self.logs[-1])
                time.sleep(delay)
                slow = (self.data, delay) if delay else None
                hosts.append(processes.start([*command, *joining], log, slow))
            yield hosts
        finally:
            for host in hosts:
                host.kill()
                host.wait()

    def finish(self, workdir: pathlib.Path, late: float = 0) -> dict[str, object]:
        with self.started(workdir, late) as hosts:
            for host, log in zip(hosts, self.logs, strict=True):
                if host.wait():
                    sys.exit(log.read_text())
        if late and "Held up" not in self.logs[-1].read_text():
            sys.exit("The last host was not held up by its data.")
        return processes.outcome(workdir)

    def reached(self) -> int:
        text = self.logs[0].read_text(errors="replace")
        return max((i for i, phase in enumerate(_PHASES) if phase in text), default=-1)

    def kill(self, workdir: pathlib.Path, phase: int, delay: float, victim: int) -> int | None:
        """The phase in which the victim died, or None if the run finished first."""

        def due() -> bool:
            time.sleep(0.05)
            if (now := self.reached()) != phase or not (name := _SAVED_IN[_PHASES[phase]]):
                return now >= phase
            return any(workdir.glob(f"checkpoints/{name}/*/commit_success.txt"))

        with self.started(workdir) as hosts:
            if not processes.wait_for(hosts[0], due):
                sys.exit(self.logs[0].read_text())
            time.sleep(delay)
            if processes.stop(hosts[victim]) >= 0:
                return None
            died_in = self.reached()
            for host in hosts:
                host.wait(300)
        return died_in


def main(_: list[str]) -> None:
    rng = random.Random(_SEED.value)
    with tempfile.TemporaryDirectory() as name:
        trial = Trial(pathlib.Path(name), _HOSTS.value)
        root = as_path(emulated_bucket.URL if _BUCKET.value else name)
        expected = trial.finish(pathlib.Path(name, "undisturbed"))

        def compare(found: dict[str, object], when: str) -> None:
            if different := [key for key in expected if found.get(key) != expected[key]]:
                sys.exit(f"{when} these differ: {', '.join(different)}")
            print(f"{when} these are bit-identical: {', '.join(sorted(expected))}", flush=True)

        spared, kills, runs = list(range(len(_PHASES)))[: _KILLS.value], 0, 0
        while (
            spared or kills < _KILLS.value
        ):  # If a run outpaces its kills, another takes the rest.
            if (runs := runs + 1) > _KILLS.value + len(_PHASES):
                sys.exit(f"No kill fell in: {', '.join(_PHASES[phase] for phase in spared)}")
            workdir, more = root / f"killed{runs}", max(0, _KILLS.value - kills - len(spared))
            for phase in sorted(spared + rng.choices(range(len(_PHASES)), k=more)):
                delay, victim = rng.uniform(0, 0.4) / runs, kills % _HOSTS.value
                if (died_in := trial.kill(workdir, phase, delay, victim)) is None:
                    break
                kills, spared = kills + 1, [x for x in spared if x != died_in]
                steps = workdir.glob("checkpoints/*/[0-9]*")
                saving = any(not (step / "commit_success.txt").exists() for step in steps)
                where = f"{_PHASES[died_in]}{', while saving' * saving}"
                print(f"Kill {kills}, of host {victim}: {where}", flush=True)
            late = f", with a host twice {_LATE.value:g} s late," * bool(_LATE.value)
            compare(trial.finish(workdir, _LATE.value), f"After kill {kills}{late}")


def _place(arguments: list[str]) -> None:
    if _BUCKET.value and not emulated_bucket.inside():
        os.environ.setdefault("TSA_JAX_LEASE_SECONDS", "6")
        again = [sys.executable, "-m", "experiments.kill_and_resume", *sys.argv[1:]]
        os.execv(sys.executable, emulated_bucket.beside(again))
    main(arguments)


if __name__ == "__main__":
    app.run(_place)
