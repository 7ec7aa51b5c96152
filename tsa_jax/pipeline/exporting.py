"""A run's model as one file that can be shared, and an account of the text in that file."""

import os

from tsa_jax.core.notices import some
from tsa_jax.io import model_file, seed_folders, workdir
from tsa_jax.io.model_file import StoredModel
from tsa_jax.io.redaction import PathRedactor
from tsa_jax.kinds.kind import SPLITS, Record
from tsa_jax.kinds.tables import table_kind

_Path = str | os.PathLike[str]
_SHOWN = 8


def export(run: _Path, output: _Path) -> list[str]:
    """Writes a run's model as one file, and returns lines that say what text the file holds."""
    folder = seed_folders.one_run(run)
    stored = workdir.open_model(folder)
    if "data" not in stored.about and folder.is_dir():
        stored.about["data"] = workdir.read_settings(folder)["data"]
    shared = shareable(stored)
    model_file.write_model(output, shared)
    return _account(shared.about) + _changed_options(stored.about["config"], shared.about["config"])


def shareable(stored: StoredModel) -> StoredModel:
    """The model without the training machine's folders, and with no way back to a table's tasks."""
    config = stored.about["config"] | {"data_dir": "data", "init_from": "", "warm_from": ""}
    config.pop("more_steps", None)  # `steps` counts them.
    if config.get("weights"):
        config["weights"] = ""
    about = stored.about | {"config": PathRedactor().settings(config)}
    about.pop("task_probe", None)  # A sketch of training examples, which only resuming needs.
    if _is_of_a_table(about):
        notes = table_kind.exported_notes(about["task"]["notes"])
        about["task"] = about["task"] | {"notes": notes}
    return stored._replace(about=about)


def _is_of_a_table(about: Record) -> bool:
    return "task" in about and about["task"]["kind"] == table_kind.Tables.name


def _account(about: Record) -> list[str]:
    """Each kind of text that came from the user's data, with its first few values."""
    config, records = about["config"], [*about.get("data", []), *about.get("earlier_data", [])]
    found = {"the dataset's name": [record["name"] for record in records] or config["dataset"]}
    if _is_of_a_table(about):
        encoding = table_kind.stored_encoding(about["task"]["notes"])
        names = [config["task_column"], config["target_column"]]
        names += [column.name for column in encoding.columns] + config["ignore_columns"]
        found["the names of columns"] = names
        found |= {f"the categories of {c.name!r}": c.categories for c in encoding.columns}
        found["the classes"] = encoding.classes
    else:
        classes = [name for record in records for x in SPLITS for name in record.get(x, ())]
        found["the names of classes"] = classes
    lines = ["Besides its weights and settings, the file holds this text:"]
    lines += [f"  {kind}: {some(map(repr, x), _SHOWN)}" for kind, x in found.items() if x]
    if any("train_images" in record for record in records):
        lines.append("It also holds hashes of training images, so that they are never tested on.")
    if _is_of_a_table(about):
        lines.append("It also holds each input's mean, deviation and unit, but no task's name.")
        if config.get("table_format", 1) == 1 and any(c.categories for c in encoding.columns):
            lines.append(
                "An older tsa-jax began this run, and did not note which categories belong to one "
                "task alone. Train it again to leave those out."
            )
    return lines


def _changed_options(before: Record, after: Record) -> list[str]:
    """The user's own code gets its options as they are stored, so a shortened path is named."""
    return [
        f"--{flag} now has {name}={after[flag][name]}, without the folder. Put that file in the "
        "folder from which the model is used."
        for flag in ("network_options", "method_options", "dataset_options")
        for name, value in before.get(flag, {}).items()
        if after[flag][name] != value
    ]
