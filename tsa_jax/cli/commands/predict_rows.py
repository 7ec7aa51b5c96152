"""`tsa-jax predict` with a model of a table."""

import pathlib
import sys
from typing import Any

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import counted
from tsa_jax.io.files import write_atomically

EARLIER = rb"[^\n]*,known_rows(,cluster)?\r?\n"


def answer(
    model: Any, known: str | None, arguments: list[str], output: pathlib.Path | None
) -> None:
    """Writes the rows of the one table in `arguments`, with their answers."""
    from tsa_jax.kinds.tables.table_prediction import to_csv

    if len(arguments) != 1:
        raise UserError(
            "This is a model of a table. Give the known rows as --support=KNOWN.csv, and then one "
            "table of rows to predict."
        )
    answers = model.predict(known or None, arguments[0])
    if output:
        write_atomically(output, to_csv(answers))
    else:
        sys.stdout.write(to_csv(answers))
    print(f"Predicted {counted(len(answers), 'row')}.", file=sys.stdout if output else sys.stderr)
