"""Asks the clients for their sums, and keeps only what may be published."""

import re
from dataclasses import replace
from pathlib import Path

from fedlab.core import Column, Federation, Metrics, Overview, Schema, Tree
from fedlab.data.names import number_name
from fedlab.data.table import find_names
from fedlab.data.wording import counted, short, some
from fedlab.protocol.findings import write_findings
from fedlab.workloads.describe.experiment import (
    FEW_VALUES,
    MAX_GROUPS,
    Chosen,
    DescribeExperiment,
)

from ..tabular.half import TabularServer
from .cohort import Cohort
from .figures import figures
from .survey import Survey
from .tables import tables


class DescribeServer(TabularServer[DescribeExperiment]):
    """Its state is the `Cohort`, so that not even a checkpoint holds a hidden count."""

    def agree(self, descriptions: list[Tree]) -> Tree:
        agreed = super().agree(descriptions)
        schema, told = Schema.from_tree(agreed["schema"]), [d["few_values"] for d in descriptions]
        schema.columns = [self._with_levels(column, told) for column in schema.columns]
        schema.sensitive = [self._with_levels(column, told) for column in schema.sensitive]
        schema.mean, schema.scale, schema.bounds = [], [], []
        thresholds = [node["min_count"] for node in descriptions]
        return agreed | {"schema": schema.to_tree(), "min_count": max(thresholds)}

    def prepare(self, agreed: Tree) -> None:
        super().prepare(agreed)
        self._chosen = Chosen.of(self.experiment.describe, self.columns)
        self._site_threshold = agreed["min_count"]

    def overview(self) -> Overview:
        """Without counts and missing shares, which could give hidden ones back."""
        chosen, names = self._chosen, self.schema.client_names
        clients = f"{self.experiment.population:,}"
        kinds = f"{len(chosen.numeric):,} numeric, {len(chosen.categorical):,} categorical"
        facts = {
            "Clients": f"{clients}: {some([*map(short, names)], 6)}" if names else clients,
            "Columns": f"{counted(len(chosen.described), 'column')} ({kinds})",
        }
        if chosen.by is not None:
            facts["Groups"] = f"by '{short(self.columns[chosen.by].name)}'"
        warnings = self.censuses[0].get("profile", {}).get("warnings", [])
        return Overview(
            facts, warnings=[re.sub(r"[<>]?([\d.]+)%", _in_words, text) for text in warnings]
        )

    def start(self) -> Tree:
        return None

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        cohort = Survey(self, federation).cohort()
        if self._site_threshold > 1:
            cohort.coarse = True
            cohort.remarks.append(
                f"Sites send nothing that rests on fewer than their threshold of people, at most "
                f"{self._site_threshold}. So their quantiles and histograms are approximate, and a "
                "level that is rare at a site counts there as (other), or as the most common one."
            )
        return cohort.to_tree(), {"rows": int(cohort.rows[0])}

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        cohort, settings = Cohort.from_tree(state), self.experiment.describe
        drawn = figures(cohort) if settings.figures else []
        main, *more = tables(cohort, settings.min_count)
        write_findings(folder, [main, *drawn, *more])
        return {}

    def _with_levels(self, column: Column, told: list[dict[str, list[float]]]) -> Column:
        """Numbers that have few values at all sites together are levels."""
        values = set[float]()
        for few in told:
            if (at := find_names([column.name], [*few])[0]) < 0:
                return column
            values |= {*[*few.values()][at]}
        is_by = find_names([self.experiment.describe.by or ""], [column.name]) == [0]
        if column.categories is None and 0 < len(values) <= (MAX_GROUPS if is_by else FEW_VALUES):
            return replace(column, categories=tuple(map(number_name, sorted(values))))
        return column


def _in_words(percent: re.Match[str]) -> str:
    """The share of a known number of rows would be a count."""
    share = float(percent[1])
    return "none" if share == 0 else "some" if share <= 50 else "most" if share < 100 else "all"
