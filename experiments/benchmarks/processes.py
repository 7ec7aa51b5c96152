"""Starting `tsa-jax` as a process of its own, and stopping it at a chosen moment."""

import pathlib
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tsa_jax.io.results import read_results

_PATIENCE = 600  # Seconds.
_SLOW_DATA = """
import sys, time
from tsa_jax.cli.main import main

def hold(event, arguments, waits=[float(sys.argv[2])]):
    if waits and event in ("os.scandir", "os.listdir") and str(arguments[0]) == sys.argv[1]:
        print("Held up by its data.", flush=True)
        time.sleep(waits.pop())

sys.addaudithook(hold)
sys.exit(main(sys.argv[3:]))
"""


def start(
    arguments: Sequence[str],
    log: pathlib.Path,
    slow_data: tuple[pathlib.Path, float] | None = None,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Starts a command whose output goes to `log`.

    Args:
        slow_data: A folder, and the seconds that it takes the command to open it.
    """
    program = ["-c", _SLOW_DATA, *map(str, slow_data)] if slow_data else ["-m", "tsa_jax"]
    with open(log, "wb") as file:
        command = [sys.executable, *program, *arguments]
        return subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)


def free_address() -> str:
    """A `--coordinator` on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def as_hosts(count: int) -> list[list[str]]:
    """For each of some processes, the flags that join them."""
    if count == 1:
        return [[]]
    shared = [f"--coordinator={free_address()}", f"--num_processes={count}"]
    return [[*shared, f"--process_id={i}"] for i in range(count)]


def wait_for(process: subprocess.Popen[bytes], moment: Callable[[], object]) -> bool:
    """Waits until `moment()` holds. False if the process ended first."""
    deadline = time.monotonic() + _PATIENCE
    while not moment():
        if process.poll() is not None:
            return False
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(f"The moment did not come in {_PATIENCE} seconds.")
        time.sleep(0.005)
    return True


def stop(process: subprocess.Popen[bytes], number: int = signal.SIGKILL) -> int:
    """Sends a signal, and returns the exit status."""
    process.send_signal(number)
    return process.wait(_PATIENCE)


def outcome(workdir: pathlib.Path) -> dict[str, Any]:
    """Everything that a run computed: the bytes of its models and log, and its results."""
    files = [*workdir.glob("*.safetensors"), workdir / "metrics.jsonl"]
    results = {k: v for k, v in read_results(workdir).items() if k not in ("seconds", "speed")}
    return {file.name: file.read_bytes() for file in files} | {"results.json": results}


def write_patterns(folder: pathlib.Path, classes: int = 16, examples: int = 8) -> pathlib.Path:
    """Writes class folders of 8-pixel images: noisy copies of one colour pattern a class."""
    for number in range(classes):
        rng = np.random.default_rng(number)
        pattern = np.kron(rng.uniform(60, 195, (2, 2, 3)), np.ones((4, 4, 1)))
        (folder / f"class{number}").mkdir(parents=True, exist_ok=True)
        for example in range(examples):
            pixels = np.clip(pattern + rng.normal(0, 60, pattern.shape), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"class{number}" / f"{example}.png")
    return folder
