"""The flags that the benchmarks on public tables share, and the records that they write."""

import argparse
import pathlib

from tsa_jax.io.results import Record, write_record


def parser(description: str | None) -> argparse.ArgumentParser:
    """Flags for where the data, the runs and the records are."""
    found = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    found.add_argument("--data_dir", type=pathlib.Path, required=True)
    found.add_argument("--workdir", type=pathlib.Path, required=True)
    found.add_argument("--records", type=pathlib.Path, default="results/tables")
    return found


def write(folder: pathlib.Path, name: str, command: str, record: Record) -> None:
    """Writes a record for `experiments.doc_tables`, with the command that makes it."""
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / f"{name}.json", {"command": command, **record})
