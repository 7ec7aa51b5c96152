"""Whole runs as real processes: killed, on several devices, and on two hosts over loopback."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from experiments.benchmarks import processes

pytestmark = pytest.mark.slow

# Neither 5 tasks a step, 7 episodes nor 19 clustered tasks divide among 2 or 4 devices.
REGRESSION = (
    "--hidden=8 --inner_steps=1 --steps=40 --cluster_steps=40 --meta_batch=5 --clusters=3 "
    "--cluster_tasks=19 --signature=weights --gather=2 --episodes=7 --val_episodes=7 "
    "--validations=2 --checkpoint_every=10"
)
IMAGES = (
    "--image_size=8 --filters=4 --depth=1 --ways=3 --shots=2 --queries=2 --inner_steps=1 "
    "--warm_steps=60 --warm_batch=32 --steps=30 --cluster_steps=30 --clusters=2 --cluster_tasks=19 "
    "--episodes=9 --val_episodes=4 --validations=1 --checkpoint_every=10 --control --cpu_devices=1 "
    "--cluster_warm_steps=120"
)
DONE = "commit_success.txt"


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """These runs are tiny, so nearly all of their time would go to optimizing machine code."""
    with pytest.MonkeyPatch.context() as patch:
        quick = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        patch.setenv("XLA_FLAGS", quick)
        yield


def command(workdir, *flags, settings=REGRESSION):
    return ["train", f"--workdir={workdir}", *settings.split(), *flags]


def finish(arguments, log, status=0, **options):
    assert processes.start(arguments, log, **options).wait(600) == status, log.read_text()
    return log.read_text()


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    finish(command(folder / "run", "--cpu_devices=1"), folder / "log")
    return folder / "run"


def assert_same_answer(workdir, reference, devices):
    ours, theirs = (json.loads((d / "results.json").read_text()) for d in (workdir, reference))
    assert (ours["devices"], theirs["devices"]) == (devices, 1)
    assert ours["usage"] == theirs["usage"]
    assert ours["clustering"]["map"]["cluster"] == theirs["clustering"]["map"]["cluster"]
    np.testing.assert_allclose(ours["per_episode"], theirs["per_episode"], rtol=1e-3)
    for name in ("model.safetensors", "control.safetensors"):
        expected = load_file(reference / name)
        for key, array in load_file(workdir / name).items():
            np.testing.assert_allclose(array, expected[key], atol=1e-4, err_msg=key)


def test_a_run_stopped_on_one_device_finishes_on_four(tmp_path, one_device):
    workdir, log = tmp_path / "run", tmp_path / "log"
    process = processes.start(command(workdir, "--cpu_devices=1"), log)
    assert processes.wait_for(process, lambda: "Training maml" in log.read_text(errors="replace"))
    assert processes.stop(process, signal.SIGINT) == 130
    assert "Traceback" not in log.read_text() and "saved" in log.read_text()
    finish(command(workdir, "--cpu_devices=4"), log)
    assert_same_answer(workdir, one_device, devices=4)


def test_two_hosts_give_the_same_answer_and_survive_the_death_of_one(tmp_path, one_device):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Gloo binds to this machine's hostname, which is not a loopback address")

    def start_pair():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        shared = f"--coordinator={address} --num_processes=2 --cpu_devices=2 --peer_timeout=20"
        return [
            processes.start(
                command(tmp_path / f"host{i}", *shared.split(), f"--process_id={i}"),
                tmp_path / f"log{i}",
            )
            for i in range(2)
        ]

    pair = start_pair()
    try:
        saved = tmp_path / "host0" / "checkpoints" / "meta" / "10" / DONE
        assert processes.wait_for(pair[0], saved.exists), (tmp_path / "log0").read_text()
        processes.stop(pair[1])
        assert pair[0].wait(300) != 0
        pair = start_pair()
        assert [process.wait(600) for process in pair] == [0, 0], (tmp_path / "log0").read_text()
    finally:
        for process in pair:
            process.kill()
    assert_same_answer(tmp_path / "host0", one_device, devices=4)
    assert not (tmp_path / "host1").exists()
    assert "on 4 CPU devices of 2 hosts" in (tmp_path / "log0").read_text()
    assert "MSE" not in (tmp_path / "log1").read_text()


def test_kills_in_every_phase_and_while_saving_change_nothing(tmp_path):
    data, log = processes.write_patterns(tmp_path / "patterns"), tmp_path / "log"
    whole, killed = (
        command(tmp_path / name, f"--dataset={data}", settings=IMAGES) for name in ("a", "b")
    )
    finish(whole, log)
    saved = tmp_path / "b" / "checkpoints"
    for moment in (
        (saved / "warm_start" / "20").exists,  # A folder is made as its save begins.
        (saved / "meta" / "10" / DONE).exists,
        lambda: "group means" in log.read_text(errors="replace"),
        (saved / "tsa_warm" / "70" / DONE).exists,
        (saved / "tsa" / "10" / DONE).exists,
        (saved / "control" / "10" / DONE).exists,
        lambda: "Scoring" in log.read_text(errors="replace"),
    ):
        process = processes.start(killed, log)
        assert processes.wait_for(process, moment), log.read_text()
        assert processes.stop(process) == -signal.SIGKILL
    assert "Training" not in finish(killed, log)
    assert processes.outcome(tmp_path / "b") == processes.outcome(tmp_path / "a")


def test_a_full_disk_stops_the_run_cleanly_and_it_resumes(tmp_path, one_device):
    workdir, log = tmp_path / "run", tmp_path / "log"
    arguments = [sys.executable, "-m", "tsa_jax", *command(workdir, "--cpu_devices=1")]
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    assert processes.wait_for(process, (workdir / "checkpoints" / "meta" / "10" / DONE).exists)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1
    assert "intact" in errors.splitlines()[-1] and "Traceback" not in errors
    assert "damaged" not in finish(command(workdir, "--cpu_devices=1"), log)
    assert processes.outcome(workdir) == processes.outcome(one_device)


def test_importing_the_library_is_light_and_a_plain_run_opens_no_socket(one_device):
    script = f"""
import sys
sys.addaudithook(lambda event, _: event in ("socket.bind", "socket.connect") and sys.exit(event))
import jax, tsa_jax
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
heavy = ("orbax.checkpoint", "matplotlib", "PIL", "tensorflow_datasets", "tensorboardX", "pooch")
assert not [name for name in heavy if name in sys.modules]
from tsa_jax.cli.main import main
assert main({command(one_device)!r}) == 0
assert not jax.distributed.is_initialized()
"""
    slurm = {**os.environ, "SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost"}
    subprocess.run([sys.executable, "-c", script], check=True, env=slurm)
