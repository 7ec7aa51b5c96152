"""absl flags made from settings, and reading them from a command line and flag files."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from absl import flags

from tsa_jax.core.config import SETTINGS, check_setting
from tsa_jax.core.errors import UserError
from tsa_jax.core.settings import Setting
from tsa_jax.io import migrations
from tsa_jax.io.files import as_path, full_name
from tsa_jax.io.flag_file import read_flag_file
from tsa_jax.pipeline.request import split_datasets

MODULE = "settings"  # The module that absl files their flags under.


def define(values: flags.FlagValues, setting: Setting) -> None:
    """Defines a setting's flag. Unset, it is left to the preset or the run."""
    text = setting.help
    if setting.choices and isinstance(setting.default, str):
        text += f" One of: {', '.join(setting.choices)}."
    definer: Any = flags.DEFINE_string  # The setting reads numbers itself.
    if isinstance(setting.default, bool):
        definer = flags.DEFINE_boolean
    elif isinstance(setting.default, dict) or setting.name == "dataset":
        definer = flags.DEFINE_multi_string
    definer(setting.name, None, text, flag_values=values, module_name=MODULE)


def define_settings(values: flags.FlagValues, names: Iterable[str]) -> None:
    """Defines a flag for each named setting of a run."""
    for name in names:
        define(values, SETTINGS[name])


def given_settings(values: flags.FlagValues, but: Container[str] = ()) -> dict[str, Any]:
    """The settings whose flags were given, as `run` takes them."""
    given = {
        name: values[name].value for name in SETTINGS if name in values and values[name].present
    }
    if "dataset" in given:
        given["dataset"] = split_datasets(given["dataset"])
    # A network may be a folder, which is checked when the request is read.
    checked = {name: check_setting(name, x) for name, x in given.items() if name != "network"}
    return {name: value for name, value in (given | checked).items() if name not in but}


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Sets the flags, and returns the other arguments. A later flag overrides an earlier one."""
    try:
        return values(["tsa-jax", *_expand(arguments, ())])[1:]
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.?')}. See --help.") from None


def _expand(arguments: Sequence[str], open_files: tuple[str, ...]) -> list[str]:
    """Replaces each `--flagfile` by its flags. A `--dataset` outside it replaces those inside."""
    own_dataset = any(a.split("=")[0] == "--dataset" for a in arguments)
    expanded, rest = [], iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            # A stored run's flags.txt lists every setting that existed when it began.
            if not (equals and migrations.is_removed(name.removeprefix("--"), value)):
                expanded.append(argument)
            continue
        path = full_name(value if equals else next(rest, ""), follow_links=True)
        if not as_path(path).is_file() and not path.startswith(("/dev/", "/proc/")):
            raise UserError(f"There is no flag file at {path}.")
        if path in open_files:
            raise UserError(f"The flag file {path} includes itself.")
        inside = _expand(read_flag_file(path, SETTINGS), (*open_files, path))
        expanded += [a for a in inside if not (own_dataset and a.startswith("--dataset="))]
    return expanded
