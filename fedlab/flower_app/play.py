"""Runs an app's ServerApp in place of fedlab's round loop."""

from contextlib import closing, suppress
from typing import cast

from flwr.serverapp import Grid, ServerApp

from fedlab.base.errors import RunError
from fedlab.base.process import tuned_process
from fedlab.base.randomness import seeded_globals
from fedlab.clients.store import DiskStore
from fedlab.protocol.engine import Engine, Nodes
from fedlab.server.job import Job
from fedlab.workloads.flower_app import FlowerAppExperiment, Project

from . import runtime
from .grid import AppGrid
from .host import host_app
from .modules import AppModules, described
from .recorder import Recorder


def play(job: Job, engine: Engine, workers: int | None, quiet: bool) -> None:
    """Nothing is written until both of the app's halves have loaded."""
    experiment = cast(FlowerAppExperiment, job.experiment)
    runtime.turn_telemetry_off()
    modules, store = AppModules(experiment.folder), DiskStore(job.folder.checkpoints)
    with (
        tuned_process(experiment.threads),
        closing(store),
        engine(Nodes(experiment, workers, store, host_app)) as workers_grid,
    ):
        recorder = Recorder(job, len(list(workers_grid.get_node_ids())))
        with (
            runtime.serving(recorder, experiment.population, quiet),
            closing(AppGrid(workers_grid, experiment, recorder)) as grid,
            modules.active(),
            seeded_globals(experiment.seed, "serverapp"),
        ):
            app = modules.load(Project.read(experiment.folder).serverapp, ServerApp)
            _record(app, grid, experiment, recorder)


def _record(
    app: ServerApp, grid: Grid, experiment: FlowerAppExperiment, recorder: Recorder
) -> None:
    planned = experiment.app.get("num-server-rounds")  # Flower's templates call it so
    recorder.start(planned if isinstance(planned, int) else 0)
    status, reason = "interrupted", None
    try:
        _serve(app, grid, experiment)
        recorder.finish()
        status = "finished"
    except Exception as error:
        status, reason = "failed", str(error)
        raise
    finally:
        with suppress(*([] if status == "finished" else [OSError])):
            recorder.end(status, reason)


def _serve(app: ServerApp, grid: Grid, experiment: FlowerAppExperiment) -> None:
    try:
        app(grid, runtime.server_context(experiment.app))
    except RunError:
        raise
    except SystemExit as error:
        if error.code:
            raise RunError(f"the ServerApp raised {described(error)}") from error
    except Exception as error:
        raise RunError(f"the ServerApp raised {described(error)}") from error
