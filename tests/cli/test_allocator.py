import json
import os
import pathlib
import platform
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.libc_ver()[0] != "glibc"
        or not pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists(),
        reason="The allocator is tuned only with glibc, and this needs a kernel with huge pages.",
    ),
]

# Reports the memory that tuning took, and the mapping that holds a later array of 64 MB.
SCRIPT = """
import json, re, resource
import numpy as np
from tsa_jax.cli import allocator

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

before = resident()
allocator.tune()
grown = resident() - before
block = bytearray(64 << 20)
address = np.frombuffer(block, np.uint8).ctypes.data + (32 << 20)
pattern = r"^([0-9a-f]+)-([0-9a-f]+) (.*?)^VmFlags:(.*?)$"
for start, end, text, flags in re.findall(pattern, open("/proc/self/smaps").read(), re.M | re.S):
    if int(start, 16) <= address < int(end, 16):
        print(json.dumps({"grown": grown, "heap": "[heap]" in text, "huge": "hg" in flags.split()}))
"""


def tuned(**settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=inherited | settings)
    return json.loads(output)


def test_large_blocks_come_from_a_heap_of_huge_pages_that_costs_nothing_until_used():
    found = tuned()
    assert found["heap"]
    assert found["huge"]
    assert found["grown"] < 16 << 20


@pytest.mark.parametrize(
    "settings", [{"MALLOC_ARENA_MAX": "2"}, {"GLIBC_TUNABLES": "glibc.malloc.arena_max=2"}]
)
def test_a_users_own_tuning_is_left_alone(settings):
    found = tuned(**settings)
    assert not found["heap"]
    assert not found["huge"]
