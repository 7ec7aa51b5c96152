"""The text of `tsa-jax COMMAND --help`."""

from collections.abc import Iterator

import numpy as np
from absl import flags

from tsa_jax.cli.command import Command
from tsa_jax.cli.flags import MODULE
from tsa_jax.core import formulations
from tsa_jax.core.config import GROUPS, SETTINGS, Config
from tsa_jax.core.settings import as_text
from tsa_jax.data import dataset_from_arrays
from tsa_jax.data.curves import SUITES
from tsa_jax.data.images.benchmarks import BENCHMARKS, MIXTURES
from tsa_jax.learners.registry import method_names
from tsa_jax.models.architectures import NETWORKS
from tsa_jax.pipeline import presets
from tsa_jax.training import startup

_WIDTH = 100
_ABOUT_DEFAULTS = (
    "Defaults are in brackets. They are those of the default method and preset; where two are "
    "shown, the first is for a small image dataset and the second for regression. Budgets grow "
    "with the data. A run's flags.txt lists the values that it used. A flag that the run's method, "
    "network and data would not read is refused."
)


def describe(name: str, command: Command, values: flags.FlagValues) -> str:
    """Usage, examples, and the flags under their headings."""
    lines = [f"Usage: tsa-jax {name} {command.usage} [--flag=value ...]", "", command.purpose, ""]
    lines += [f"  tsa-jax {name} {example}" for example in command.examples]
    notes = "Any flag can also be a line of a --flagfile=FILE."
    if training := name == "train":
        notes += f" {_ABOUT_DEFAULTS}"
    elif "episodes" in values and "seed" in values:
        notes += " Settings default to the run's own."
    lines += ["", flags.text_wrap(notes, _WIDTH)]
    defaults, column = _defaults() if training else {}, max(map(len, values)) + 6
    for heading, names in _sections(values):
        lines += ["", f"{heading}:"]
        for flag in (values[flag_name] for flag_name in names):
            default = defaults.get(flag.name) or flag.default
            text = flag.help + _names(flag.name, training) + (f" [{default}]" if default else "")
            lines.append(
                flags.text_wrap(text, _WIDTH, " " * column, f"  --{flag.name}".ljust(column))
            )
    return "\n".join(lines)


def _sections(values: flags.FlagValues) -> Iterator[tuple[str, list[str]]]:
    sections = {heading: list(group) for heading, group in GROUPS.items()}
    sections["Devices and hosts"] = [one.name for one in (*startup.SETTINGS, formulations.SETTING)]
    ours = {flag.name for flag in values.flags_by_module_dict().get(MODULE, ())}
    yield "Flags", [name for name in values if name not in ours]
    for heading, group in sections.items():
        if names := [name for name in group if name in ours]:
            yield heading, names


def _names(flag: str, training: bool) -> str:
    names = {
        "method": method_names(),
        "network": NETWORKS,
        "dataset": (*SUITES, *BENCHMARKS, *MIXTURES),
    }
    return f" Built in: {', '.join(names[flag])}." if training and flag in names else ""


def _defaults() -> dict[str, str]:
    pixels = np.random.default_rng(0).integers(0, 256, (300, 32, 32, 3), np.uint8)
    small = dataset_from_arrays(pixels, np.arange(300) % 15)
    configs: list[Config] = [
        presets.resolve({"dataset": x})[0].config for x in (small, "regression")
    ]
    shown = {name: dict.fromkeys(as_text(getattr(c, name)) for c in configs) for name in SETTINGS}
    fixed = {"dataset": "regression", "data_dir": "data", "control": "true only with no --dataset"}
    return {name: "; ".join(x) for name, x in shown.items() if "{}" not in x} | fixed
