"""Base class for results that render as a table in a terminal or a notebook."""

from html import escape
from typing import Any, ClassVar

from tabulate import tabulate


class TabularResult:
    """A result with a one-sentence summary and a small table."""

    headers: ClassVar[tuple[str, ...]] = ()

    @property
    def summary(self) -> str:
        raise NotImplementedError

    def rows(self) -> list[tuple[Any, ...]]:
        return []

    def format_table(self, style: str) -> str:
        rows = self.rows()
        return tabulate(rows, self.headers, tablefmt=style, disable_numparse=True) if rows else ""

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.format_table('simple' if self.headers else 'plain')}".rstrip()

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.summary)}</p>{self.format_table('html')}"
