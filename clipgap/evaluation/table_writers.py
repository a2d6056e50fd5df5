"""CSV, Markdown and LaTeX table writers. Text cells are escaped for each format."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from clipgap.utils.console import create_table, print_table
from clipgap.utils.files import write_text

MISSING_VALUE = "-"
_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    # After \\, LaTeX parses [ and * as options. It typesets -- as a dash.
    **{char: f"{{{char}}}" for char in "[*-"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Spread(NamedTuple):
    """A mean and a sample standard deviation, each NaN if there are too few values."""

    mean: float
    deviation: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        mean = np.mean(values).item() if len(values) else math.nan
        return cls(mean, np.std(values, ddof=1).item() if len(values) > 1 else math.nan)


Cell = str | int | float | Spread  # NaN marks a missing value.


def format_cell(cell: Cell, plus_minus: str = "±") -> str:
    if isinstance(cell, Spread):
        values = cell[:1] if math.isnan(cell.deviation) else cell
        return f" {plus_minus} ".join(map(format_cell, values))
    if isinstance(cell, float):
        return MISSING_VALUE if math.isnan(cell) else f"{cell:.1f}"
    return str(cell)


def list_table_files(stem: Path) -> list[Path]:
    return [stem.with_suffix(suffix) for suffix in (".csv", ".md", ".tex")]


@dataclass
class Table:
    """A table whose first `num_text_columns` columns are text and left-aligned."""

    headings: list[str]
    rows: list[list[Cell]]
    num_text_columns: int = 1

    def write(self, stem: Path) -> None:
        """Write the table to `stem` with the suffixes .csv, .md and .tex."""
        csv_path, markdown_path, latex_path = list_table_files(stem)
        write_text(csv_path, self.to_csv(), "utf-8-sig")  # Excel needs the BOM.
        write_text(markdown_path, self.to_markdown())
        write_text(latex_path, self.to_latex())

    def print(self, caption: str) -> None:
        table = create_table(*self.headings)
        for row in self.rows:
            table.add_row(*map(format_cell, row))
        print_table(table, caption)

    def to_csv(self) -> str:
        """A `Spread` takes two columns, so that a spreadsheet reads both as numbers."""

        def sanitize_cell(cell: str | float) -> str | float:
            if isinstance(cell, str):  # Spreadsheets evaluate these prefixes as formulas.
                return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell
            return "" if math.isnan(cell) else round(cell, 2)

        columns: list[Sequence[Any]] = []
        for heading, *cells in zip(*self._all_rows, strict=True):
            if cells and isinstance(cells[0], Spread):
                columns += zip((heading, f"{heading} std"), *cells, strict=True)
            else:
                columns.append([heading, *cells])
        buffer = io.StringIO()
        csv.writer(buffer).writerows(map(sanitize_cell, row) for row in zip(*columns, strict=True))
        return buffer.getvalue()

    def to_markdown(self) -> str:
        def escape_markdown(text: str) -> str:
            text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", text)

        header, *rows = self._format_rows(escape_markdown)
        alignments = [
            "---" if index < self.num_text_columns else "--:" for index in range(len(header))
        ]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignments, *rows))

    def to_latex(self) -> str:
        cells = self._format_rows(_escape_latex, plus_minus=r"$\pm$")
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        column_spec = "l" * self.num_text_columns + "r" * (
            len(self.headings) - self.num_text_columns
        )
        lines = [
            rf"\begin{{tabular}}{{{column_spec}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
        ]
        return "\n".join([*lines, r"\end{tabular}", ""])

    @property
    def _all_rows(self) -> list[list[Cell]]:
        return [[*self.headings], *self.rows]

    def _format_rows(self, escape: Callable[[str], str], plus_minus: str = "±") -> list[list[str]]:
        return [
            [
                escape(" ".join(cell.split()))
                if isinstance(cell, str)
                else format_cell(cell, plus_minus)
                for cell in row
            ]
            for row in self._all_rows
        ]


def _escape_latex(text: str) -> str:
    return re.sub(r"^[\[*]|(?<=-)-|[&%$#_{}\\~^<>|]", lambda match: _LATEX_ESCAPES[match[0]], text)
