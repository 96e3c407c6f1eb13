"""What a run took its data to be, as the text that the terminal and the report show."""

from dataclasses import dataclass, field

COLUMN_HEADER = ("column", "type", "missing", "categories")
_PRINTED_COLUMNS = 20
_PRINTED_OF_MANY = 8


@dataclass
class Overview:
    facts: dict[str, str] = field(default_factory=dict)
    """A line for each heading, such as "Rows" or "Clients"."""
    columns: list[tuple[str, str, str, str]] = field(default_factory=list)
    """The name, type, missing share and number of categories of the first columns."""
    more_columns: int = 0
    """How many columns are not listed."""
    warnings: list[str] = field(default_factory=list)
    """They become notes of the run."""

    def lines(self) -> list[str]:
        width = max(map(len, self.facts), default=0)
        lines = [f"{heading:<{width}}  {text}" for heading, text in self.facts.items()]
        many = len(self.columns) > _PRINTED_COLUMNS
        shown = self.columns[:_PRINTED_OF_MANY] if many else self.columns
        if shown:
            rows = [COLUMN_HEADER, *shown]
            a, b, c, d = (max(map(len, cells)) for cells in zip(*rows, strict=True))
            lines += [f"  {w:<{a}}  {x:<{b}}  {y:>{c}}  {z:>{d}}".rstrip() for w, x, y, z in rows]
        if hidden := len(self.columns) - len(shown) + self.more_columns:
            lines.append(f"  and {hidden:,} more columns")
        return lines
