"""What a run shows while it goes: a live bar on a terminal, and plain lines elsewhere."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedlab.base.terminal import printable as printable
from fedlab.base.terminal import say as say
from fedlab.plugins.compatibility import Property
from fedlab.protocol.findings import cells_of
from fedlab.protocol.overview import Overview
from fedlab.protocol.run_folder import RunFolder
from fedlab.protocol.tables import to_text
from fedlab.protocol.updates import Metrics
from fedlab.protocol.workload import Experiment
from fedlab.results.loading import load
from fedlab.server.job import Observer

SECONDS_BETWEEN_LINES = 2.0


@contextmanager
def progress(quiet: bool) -> Iterator[Observer]:
    if quiet:
        yield Observer()
    elif not sys.stdout.isatty():
        yield Lines()
    else:
        bar = Bar()
        try:
            yield bar
        finally:
            bar.close()


def format_number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


class Lines(Observer):
    def on_start(self, experiment: Experiment, folder: Path, round: int, rounds: int) -> None:
        self._headline, self._rounds, self._due = experiment.headline, rounds, 0.0
        self._latest: Metrics = {}
        self._resumable = not experiment.ruled_out(Property.RESUME)
        self.say(f"Run folder: {folder}")
        if round:
            self.say(f"Resuming after round {round} of {rounds}.")

    def on_data(self, overview: Overview) -> None:
        self.say("\n".join(overview.lines()))

    def on_round(self, line: Metrics) -> None:
        self._latest |= line
        if time.monotonic() >= self._due or line["round"] == self._rounds:
            self._due = time.monotonic() + SECONDS_BETWEEN_LINES
            total = f"/{self._rounds}" if self._rounds else ""
            self.say(f"round {line['round']}{total}  {self._current()}")

    def on_note(self, text: str) -> None:
        self.say(text)

    def on_end(self, folder: Path) -> None:
        results = load(folder)
        summary = results.summary
        seconds = summary["timing"]["rounds_s"]
        rounds = f"{summary['rounds']} round{'s' * (summary['rounds'] != 1)}"
        self.say(f"{summary['status'].capitalize()} after {rounds}, {seconds:.1f} s.")
        if summary.get("diverged"):  # its error says what to try
            return
        if "unscored" in summary:
            self.say(f"Warning: {summary['unscored']}")
        if summary["status"] != "finished":
            command = "deploy resume" if summary["engine"] == "sites" else "resume"
            if self._resumable:
                self.say(f"Continue with: fedlab {command} {shlex.quote(str(folder))}")
            return
        for finding in results.findings:
            if finding.get("main"):
                lines = [finding["title"], to_text(cells_of(finding)), *finding["remarks"]]
                self.say("\n".join(["", *lines, ""]))
        width = max(map(len, summary["metrics"]), default=0)
        for name in sorted(summary["metrics"], key=lambda name: name not in self._headline):
            value = format_number(results.metrics[name]) + results.caveat(name)
            self.say(f"  {name:<{width}}  {value}")
        if coverage := results._coverage():
            self.say("\n".join(filter(None, [coverage.sentence(), coverage.warning()])))
        self.say(f"Report: {RunFolder(folder).report}")

    def say(self, text: str) -> None:
        say(text)

    def _current(self) -> str:
        names = [name for name in self._headline if name in self._latest]
        names = names or [name for name in self._latest if name != "round"][:1]
        return "  ".join(f"{name} {format_number(self._latest[name])}" for name in names)


class Bar(Lines):
    def __init__(self) -> None:
        self._progress = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=Console(),
            refresh_per_second=5,
        )

    def on_start(self, experiment: Experiment, folder: Path, round: int, rounds: int) -> None:
        super().on_start(experiment, folder, round, rounds)
        self._task = self._progress.add_task("", total=rounds or None, completed=round)
        self._progress.start()

    def on_round(self, line: Metrics) -> None:
        self._latest |= line
        self._progress.update(
            self._task, completed=line["round"], description=printable(self._current())
        )

    def on_end(self, folder: Path) -> None:
        self.close()
        super().on_end(folder)

    def say(self, text: str) -> None:
        self._progress.console.out(printable(text), highlight=False)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
