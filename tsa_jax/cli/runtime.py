"""The flags that say where a command runs. A command also tunes its process's allocator."""

from absl import flags

from tsa_jax.cli import allocator
from tsa_jax.cli.flags import define
from tsa_jax.core import formulations
from tsa_jax.training import startup


def define_flags(values: flags.FlagValues) -> None:
    for setting in (*startup.SETTINGS, formulations.SETTING):  # `main` applies the last.
        define(values, setting)


def start(values: flags.FlagValues) -> None:
    """Applies those flags."""
    allocator.tune()
    startup.start(**{setting.name: values[setting.name].value for setting in startup.SETTINGS})


def prepare(*, spread: bool = True, lean: bool = False) -> None:
    """Sets up a command that has none of those flags.

    Args:
        lean: Leave the allocator alone. Tuned, it can hold a second copy of a program's scratch.
    """
    if not lean:
        allocator.tune()
    startup.prepare(spread=spread)
