"""One self-contained HTML page of tables and figures, for one run or many."""

from tsa_jax.report.page import write_report

__all__ = ["write_report"]
