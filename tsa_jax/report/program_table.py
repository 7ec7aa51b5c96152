"""The table that `tsa-jax compile` prints."""

from tsa_jax.io.results import Record

_COLUMNS = {
    "Arguments": ("argument_bytes", "B"),
    "Resident": ("resident_bytes", "B"),
}
_COMPILERS = {
    "FLOPs*": ("flops_per_step", "FLOP"),
    "Accessed*": ("bytes_per_step", "B"),
    "Scratch": ("scratch_bytes", "B"),
    "Memory": ("memory_bytes", "B"),
}
_VERDICTS = {True: "yes", False: "no", None: "unknown"}


def describe_programs(found: Record) -> str:
    """A line for each program, under one that says what they were compiled for."""
    rows = program_rows(found)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    done = "Compiled" if found["compiled"] else "Lowered, but not compiled,"
    each = amount(found["device_memory_bytes"], "B")
    title = f"{done} for {found['topology']}: {found['devices']} x {each}. One step on one device:"
    note = ["", "* The compiler counts each loop's body once."] if found["compiled"] else []
    return "\n".join([title, "", *lines, *note])


def program_rows(found: Record) -> list[list[str]]:
    """The headings, then each program's cells."""
    columns = _COLUMNS | (_COMPILERS if found["compiled"] else {})
    rows = [["Program", *columns, "Fits", "Collectives"]]
    for name, program in found["programs"].items():
        figures = [amount(program[key], unit) for key, unit in columns.values()]
        collectives = _describe_collectives(program["collectives"])
        rows.append([name, *figures, _VERDICTS[program["fits"]], collectives])
    return rows


def _describe_collectives(counts: dict[str, int] | None) -> str:
    if counts is None:  # Only a compiler counts them.
        return "-"
    return ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "none"


def amount(number: int | None, unit: str) -> str:
    """Formats a quantity to three significant digits with an SI prefix, such as `1.25 MB`."""
    if number is None:
        return "-"
    rounded = float(f"{number:.3g}")
    power = min(5, (len(str(int(rounded))) - 1) // 3)
    return f"{rounded / 1000**power:g} {' kMGTP'[power].strip()}{unit}"
