"""The ServerApp. It is the same on every grid."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedlab.base.process import tuned_process

from .job import Job
from .loop import Loop


def server_app(
    open_job: Callable[[Context], AbstractContextManager[Job]],
    site_grid: Callable[[Grid], Grid] = lambda grid: grid,
) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with open_job(context) as job, tuned_process(job.experiment.threads):
            Loop(job, site_grid(grid) if job.sites else grid, context.run_id).run()

    return app
