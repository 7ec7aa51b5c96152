"""Compiles every phase of three recipes for three TPU slices, and writes the docs' table.

    python -m experiments.compile_recipes               # needs the `tpu` extra
    python -m experiments.compile_recipes --lower_only  # does not

Each slice takes a process of its own, since JAX fixes its devices when it starts.
"""

import json
import multiprocessing
import pathlib
import sys
from collections.abc import Mapping, Sequence
from concurrent import futures

from absl import app, flags

from tsa_jax.cli import main as cli
from tsa_jax.io.files import write_atomically
from tsa_jax.io.results import Record
from tsa_jax.report.program_table import amount

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "compile.md"
BEGIN, END = "<!-- make compile-tpu -->\n", "<!-- end -->\n"
CHIPS = {"v4:2x2x2": 8, "v5e:8x8": 64, "v5e:16x16": 256}
RECIPES = {
    "paper": ["--preset=paper"],
    "default": [],
    "pretrained": ["--network=dinov2_small"],
}
_SHOWN = ("embedding", "warm_start", "meta", "clustering_fit", "tsa", "tsa_lora", "test_score")
_LOWERED = {"Arguments": ("argument_bytes", "B"), "Resident": ("resident_bytes", "B")}
_COMPILED = {"Accessed": ("bytes_per_step", "B"), "Memory": ("memory_bytes", "B")}


def command(recipe: str, topology: str) -> list[str]:
    """The arguments of `tsa-jax`, for 4 tasks or 32 supervised images on each chip."""
    chips = CHIPS[topology]
    batches = [f"--meta_batch={4 * chips}"]
    if recipe == "default":  # The others have no supervised phase.
        batches.append(f"--warm_batch={32 * chips}")
    shared = [f"--topology={topology}", "--dataset=cifar_fs", "--control", *batches]
    return ["compile", *shared, *RECIPES[recipe]]


def table(found: Mapping[str, Sequence[Record]]) -> str:
    """Markdown for each recipe's reports. A cell has one figure where the slices agree."""
    reports = next(iter(found.values()))
    compiled, slices = reports[0]["compiled"], [f"`{report['topology']}`" for report in reports]
    columns = _LOWERED | (_COMPILED if compiled else {})
    done = "Compiled and not run" if compiled else "Lowered, and neither compiled nor run"
    counts = ", ".join(f"{len(each[0]['programs'])} ({name})" for name, each in found.items())
    lines = [
        f"**{done}**, with JAX {reports[0]['versions']['jax']}, for {' / '.join(slices)}.",
        f"The runs have {counts} programs. These are the main ones, on one device:",
        "",
        f"| Recipe | Program | {' | '.join(columns)} |",
        "|---" * (2 + len(columns)) + "|",
    ]
    for recipe, each in found.items():
        for name in (name for name in _SHOWN if name in each[0]["programs"]):
            cells = [
                [amount(report["programs"][name][key], unit) for report in each]
                for key, unit in columns.values()
            ]
            row = [cell[0] if len(set(cell)) == 1 else " / ".join(cell) for cell in cells]
            lines.append(f"| {recipe} | `{name}` | {' | '.join(row)} |")
    return "\n".join(lines) + "\n"


def with_table(page: str, text: str) -> str:
    """The page, with `text` between its two marks."""
    return page[: page.index(BEGIN)] + BEGIN + text + page[page.index(END) :]


def on_slice(topology: str, workdir: str, extra: Sequence[str]) -> dict[str, Record]:
    """Each recipe's report."""
    reports = {}
    for recipe in RECIPES:
        output = pathlib.Path(workdir, f"{recipe}_{topology.replace(':', '_')}.json")
        arguments = [*command(recipe, topology), *extra, f"--output={output}"]
        print("\ntsa-jax", *arguments, flush=True)
        if status := cli.main(arguments):
            sys.exit(status)
        reports[recipe] = json.loads(output.read_text())
    return reports


def main(argv: list[str]) -> None:
    given, slices = flags.FLAGS, []
    extra = [f"--data_dir={given.data_dir}", *["--lower_only"] * given.lower_only]
    for topology in CHIPS:
        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            slices.append(process.submit(on_slice, topology, given.workdir, extra).result())
    found = {recipe: [reports[recipe] for reports in slices] for recipe in RECIPES}
    write_atomically(PAGE, with_table(PAGE.read_text("utf-8"), table(found)))
    print(f"\nWrote the table in {PAGE}.")


if __name__ == "__main__":
    flags.DEFINE_string("workdir", "runs/compile", "Where each report is kept.")
    flags.DEFINE_string("data_dir", "data", "Where CIFAR-FS is, or is downloaded to.")
    flags.DEFINE_boolean("lower_only", False, "Stop before the compiler, so as to need no libtpu.")
    app.run(main)
