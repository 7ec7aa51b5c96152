"""What one device's share of a program costs, according to its compiler."""

import collections
import math
import re
from typing import Any

import jax

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def argument_bytes(lowered: jax.stages.Lowered) -> int:
    """The size of one device's arguments, which needs no compiler."""
    arguments = jax.tree.leaves(lowered.args_info)
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in arguments)


def of_compiled(compiled: jax.stages.Compiled) -> dict[str, Any]:
    """The compiler's figures. It counts the body of every loop once, inner loops included."""
    cost: Any = compiled.cost_analysis()
    held: Any = compiled.memory_analysis()
    kept = held.argument_size_in_bytes + held.output_size_in_bytes - held.alias_size_in_bytes
    return {
        "flops_per_step": int(cost.get("flops", 0)),
        "bytes_per_step": int(cost["bytes accessed"]),
        "collectives": dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or ""))),
        "argument_bytes": held.argument_size_in_bytes,
        "scratch_bytes": held.temp_size_in_bytes,
        "memory_bytes": kept + held.temp_size_in_bytes + held.generated_code_size_in_bytes,
    }
