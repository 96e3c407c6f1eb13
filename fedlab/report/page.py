"""The report.html of one run."""

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from fedlab.base.errors import InputError
from fedlab.progress import format_number
from fedlab.protocol.config import flatten
from fedlab.protocol.run_folder import RunFolder
from fedlab.protocol.workload import Experiment
from fedlab.results.loading import Results, load
from fedlab.server.job import Observer

from .markup import bullets, charts, spread_charts, table, write_page
from .overview import data_section
from .plots import metric_plots

MAX_LISTED_CLIENTS = 50


class ReportWriter(Observer):
    def on_start(self, experiment: Experiment, folder: Path, round: int, rounds: int) -> None:
        self._headline = experiment.headline

    def on_end(self, folder: Path) -> None:
        write_report(load(folder), self._headline)


def write_report(results: Results, headline: Sequence[str] = ()) -> None:
    summary, settings = results.summary, flatten(results.config)
    if not summary:
        raise InputError(f"{results.folder} has no summary. `fedlab resume` writes it again.")
    names = [
        name for name in dict.fromkeys([*headline, *results.metrics]) if name in results.metrics
    ]
    finals = {name: format_number(results.metrics[name]) + results.caveat(name) for name in names}
    cost = {name: summary[name] for name in ("rounds", "client_updates", "bytes_up", "bytes_down")}
    problem = summary.get("error") or summary.get("unscored")
    groups = {"": [results] if results.history else []}
    body = f"""
{f'<p class="error">{escape(problem)}</p>' if problem else ""}
{charts(groups, names)}
{metric_plots(results.plots, of_test_rows=bool(results.config.get("metrics")))}
{spread_charts(groups, names)}
{_clients(results, names)}
{data_section(summary)}
{bullets("Notes", summary.get("notes", ()))}
<div class="tables"><div>
{table("Final metrics", finals.items())}
{table("Cost", ((k, format_number(v)) for k, v in (cost | summary["timing"]).items()))}
{table("Versions", summary["versions"].items())}
</div><div>
{table("Settings", ((k, json.dumps(v, ensure_ascii=False)) for k, v in settings.items()))}
</div></div>"""
    leading = [f"{n} {finals[n]}" for n in names if n in headline]
    subtitle = " · ".join([str(settings["workload"]), results.status, *leading])
    write_page(RunFolder(results.folder).report, results.folder.name, subtitle, body)


def _clients(results: Results, names: Sequence[str]) -> str:
    if not 1 < len(results.clients) <= MAX_LISTED_CLIENTS:
        return ""
    columns = ["test_rows", *(name for name in names if any(name in c for c in results.clients))]
    rows = (
        [client["name"], *(format_number(client[c]) if c in client else "" for c in columns)]
        for client in results.clients
    )
    return table("Clients", rows, ["client", *columns])
