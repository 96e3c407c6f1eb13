"""What a run of trees writes for its report: the importance of each column, and every node."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedlab.core import Column, Plot
from fedlab.data.table import DATES
from fedlab.data.wording import short
from fedlab.protocol.findings import Finding, ResultFigure, ResultTable
from fedlab.protocol.tables import write_tables
from fedlab.workloads.trees.bins import MISSING
from fedlab.workloads.trees.forest import LEAF, left_children
from fedlab.workloads.trees.model import Boosted, TreeSchema

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_BARS = 20


def tree_findings(
    model: Boosted, nodes: Mapping[str, np.ndarray], schema: TreeSchema, figure: bool
) -> list[Finding]:
    """Without `figure` the bars are only on the report's page, which saves loading Matplotlib."""
    about = (
        "trees.csv has a line for each node. A row goes to the node `left` if its number is below "
        "`below`, or its category is among `categories`, and else to the next one."
    )
    table = ResultTable("trees", "The trees", [*_nodes(model, nodes, schema)], remarks=[about])
    return [_Importance(_importances(model, nodes["gain"], schema.features), figure), table]


@dataclass
class _Importance:
    records: list[dict[str, Any]]
    figure: bool
    title: str = "Feature importance"
    remarks: tuple[str, ...] = (
        "Each column's share of what all splits gained on the training rows. It favours columns "
        "with many values, and correlated columns share their gain. It shows no cause.",
    )

    def write(self, folder: Path) -> dict[str, Any]:
        files = write_tables(folder / "importance", self.records, ())
        leading = self.records[:MAX_BARS]
        if not self.figure:
            bars = {own["column"]: own["importance"] for own in leading}
            return {"files": files, "plot": asdict(Plot("share of the gain", "", bars=bars))}

        def draw(figure: "Figure") -> None:
            axes = figure.subplots()
            axes.barh(range(len(leading)), [own["importance"] for own in leading], color="#0072b2")
            axes.set_yticks(range(len(leading)), [short(own["column"]) for own in leading])
            axes.set(xlabel="Share of the gain", ylim=(len(leading) - 0.4, -0.6))
            axes.grid(visible=False, axis="y")

        inches = 5.5, 0.7 + 0.22 * len(leading)
        drawn = ResultFigure("importance", self.title, draw, inches).write(folder)
        return drawn | {"files": files + drawn["files"]}


def _importances(model: Boosted, gain: np.ndarray, features: list[Column]) -> list[dict[str, Any]]:
    is_split = model.forest.column != LEAF
    columns = model.forest.column[is_split]
    splits = np.bincount(columns, minlength=len(features))
    gains = np.bincount(columns, gain[is_split], len(features))
    shares = gains / (gains.sum() or 1)
    return [
        {"column": features[at].name, "importance": shares[at].item()}
        | {"gain": gains[at].item(), "splits": splits[at].item()}
        for at in np.argsort(-gains, kind="stable")
    ]


def _nodes(
    model: Boosted, nodes: Mapping[str, np.ndarray], schema: TreeSchema
) -> Iterator[dict[str, Any]]:
    forest, features = model.forest, schema.features
    names = schema.outputs[-forest.value.shape[1] :]
    values = (forest.value * np.array(schema.target_scale or 1.0)).tolist()
    places = [
        (tree, place, left)
        for tree, own in enumerate(np.split(forest.column, np.cumsum(forest.sizes)[:-1]), 1)
        for place, left in enumerate(left_children(own).tolist())
    ]
    thresholds, rows = model.thresholds().tolist(), nodes["rows"].astype(int).tolist()
    no_split = dict.fromkeys(("column", "below", "categories", "missing", "left", "gain"))
    for node, (tree, place, left) in enumerate(places):
        record = {"tree": tree, "node": place, "rows": rows[node], **no_split}
        if left < 0:
            yield record | {f"value({n})": own for n, own in zip(names, values[node], strict=True)}
            continue
        column, goes_left = features[forest.column[node]], model.left_bins(node)
        if column.categories is None:
            record["below"] = _shown(thresholds[node], column)
        else:
            sides = zip(column.categories, goes_left[1:], strict=True)
            record["categories"] = "; ".join(name for name, is_left in sides if is_left)
        yield record | {
            "column": column.name,
            "missing": "left" if goes_left[MISSING] else "right",
            "left": left,
            "gain": float(nodes["gain"][node]),
        }


def _shown(threshold: float, column: Column) -> str:
    if column.notation in DATES and abs(threshold) < 2e6:
        return str(np.datetime64(round(threshold * 86_400), "s"))
    return str(np.float32(threshold))
