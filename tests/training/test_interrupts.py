"""A signal ends a process whose main thread is stuck in native code."""

import signal
import subprocess
import sys

import pytest

from tsa_jax.core import interrupts

# Loaded by path, to skip importing JAX. A mutex that is locked twice never returns.
STUCK = """
import ctypes, runpy, sys
found = runpy.run_path(sys.argv[1])
limits = dict.fromkeys(["GRACE", "GRACE_IF_IDLE", "GRACE_IF_REPEATED"], 1e9) | {sys.argv[2]: 0.25}
found["requested"].__globals__.update(limits)
lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(256)
with found["enforced"](), found["deferred"]():
    lock(mutex), print(flush=True), lock(mutex)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses the C library's mutex")
@pytest.mark.parametrize(
    ("number", "limit"),
    [
        (signal.SIGTERM, "GRACE"),
        (signal.SIGTERM, "GRACE_IF_IDLE"),
        (signal.SIGINT, "GRACE_IF_REPEATED"),
        (signal.SIGINT, "GRACE"),
    ],
)
def test_a_stuck_process_is_ended(number, limit):
    command = [sys.executable, "-c", STUCK, interrupts.__file__, limit]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            if number == signal.SIGINT:
                for _ in range(2):  # Neither waiting nor one Ctrl-C ends it.
                    with pytest.raises(subprocess.TimeoutExpired):
                        process.wait(1)
                    process.send_signal(number)
            else:
                process.send_signal(number)
            assert process.wait(300) == 128 + number
            assert b"Stopped by force" in process.stderr.read()
        finally:
            process.kill()
