"""What a command is, and the flags that several share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from absl import flags

from tsa_jax.core.errors import UserError
from tsa_jax.models.pretrained.hub import PUBLISHED
from tsa_jax.pipeline import user_code


class Command(NamedTuple):
    """A line of help, the arguments after the flags, what to define and to run, and examples."""

    purpose: str
    usage: str
    define: Callable[[flags.FlagValues], None]
    run: Callable[[flags.FlagValues, list[str]], None]
    examples: tuple[str, ...]
    takes_arguments: bool = False


def string(values: flags.FlagValues, name: str, text: str) -> None:
    flags.DEFINE_string(name, None, text, flag_values=values)


def required(values: flags.FlagValues, name: str) -> str:
    if not values[name].value:
        raise UserError(f"--{name} is required: {values[name].help}")
    return str(values[name].value)


def define_source(values: flags.FlagValues) -> None:
    string(values, "workdir", "The directory of a trained run.")
    string(values, "model", "A file from `tsa-jax export`, in place of --workdir.")


def has_source(values: flags.FlagValues) -> bool:
    """An empty value counts, so that an unset shell variable does not change the model."""
    return values.workdir is not None or values.model is not None


def refuse(values: flags.FlagValues, names: Iterable[str], why: str) -> None:
    """Refuses any of these flags, which would otherwise be ignored."""
    for name in names:
        if values[name].value:
            raise UserError(f"--{name} {why}.")


def source(values: flags.FlagValues) -> str:
    if bool(values.workdir) == bool(values.model):
        raise UserError("Give one of --workdir=DIR and --model=FILE.")
    return values.workdir or values.model


def define_network(values: flags.FlagValues, default: str = "") -> None:
    string(
        values,
        "network",
        f"With no trained model, a pretrained network: {', '.join(PUBLISHED)} or a folder."
        f"{default} With one, your own network as FILE.py:NAME, if it was trained with that.",
    )


def define_code(values: flags.FlagValues, *names: str) -> None:
    for name in names:
        string(values, name, f"Your own {name} as FILE.py:NAME, if the model was trained with one.")


def code(values: flags.FlagValues) -> dict[str, Any]:
    """The references to the user's own code that were given."""
    return {name: values[name].value for name in user_code.FLAGS if name in values}
