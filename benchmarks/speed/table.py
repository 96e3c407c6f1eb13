"""Markdown tables, printed row by row."""

from agreement import agrees, distance
from work import Outcome, Work


class Table:
    """It prints a heading whenever the columns change, and remembers the checks that failed."""

    def __init__(self) -> None:
        self.disagreements: list[str] = []
        self._columns: list[str] = []

    def row(self, cells: dict[str, str]) -> None:
        if [*cells] != self._columns:
            self._columns = [*cells]
            print(f"\n| {' | '.join(cells)} |\n" + "|---" * len(cells) + "|")
        print(f"| {' | '.join(cells.values())} |", flush=True)

    def comparison(
        self, title: str, ours: Outcome, against: str, theirs: Outcome, work: Work | None
    ) -> None:
        """`work` is what both did, unless they did different things."""
        cell = ""
        if work:
            apart = distance(work, ours.weights, theirs.weights)
            cell = self.checked(f"{title} against {against}", apart)
        self.row(
            {
                "Work": title,
                "fedlab": speed(ours.speed),
                "Against": against,
                "Its speed": speed(theirs.speed),
                "Ratio": f"**{ours.ratio_to(theirs):.2f}**",
                "Distance": cell,
            }
        )

    def checked(self, title: str, apart: float) -> str:
        """The cell for a distance between two trained models."""
        if agrees(apart):
            return f"{apart:.0e}"
        self.disagreements.append(title)
        return f"**{apart:.2g}, too far**"


def speed(updates_per_second: float) -> str:
    return (
        f"{updates_per_second:,.0f}" if updates_per_second >= 100 else f"{updates_per_second:.3g}"
    )
