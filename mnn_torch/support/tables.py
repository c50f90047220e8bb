"""Tables for the terminal and for notebooks. Cells may hold a file's names, so they are always escaped."""

import html
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ..format.errors import printable

_CELL_LENGTH = 64


@dataclass(frozen=True)
class TextTable:
    """Rows of text between lines of prose. The ``numeric`` columns are aligned right."""

    before: Sequence[str]
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    after: Sequence[str]
    numeric: Collection[str] = ()

    def text(self) -> str:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
        for column in self.columns:
            table.add_column(column, justify="right" if column in self.numeric else "left", no_wrap=True)
        for row in self.rows:
            table.add_row(*(Text(printable(cell, _CELL_LENGTH)) for cell in row))
        buffer = io.StringIO()
        Console(file=buffer, width=1000, color_system=None, force_jupyter=False).print(table)
        body = [line.rstrip() for line in buffer.getvalue().splitlines()]
        return "\n".join([*map(_line, self.before), *body, *map(_line, self.after)])

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ("right" if column in self.numeric else "left" for column in self.columns)
            texts = (html.escape(printable(cell, _CELL_LENGTH)) for cell in cells)
            parts = (f'<{tag} style="text-align:{s}">{t}</{tag}>' for s, t in zip(sides, texts, strict=True))
            return f"<tr>{''.join(parts)}</tr>"

        def prose(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(html.escape(_line(line)) for line in lines)}</p>"

        body = row("th", self.columns) + "".join(row("td", cells) for cells in self.rows)
        # The class keeps notebooks from reading dollar signs in names as mathematics.
        return (
            f'<div class="tex2jax_ignore">{prose(self.before)}<table>{body}</table>{prose(self.after)}</div>'
        )


def _line(text: str) -> str:
    return printable(text, 2000)
