"""fedlab beside a rival on one model, in client updates per CPU second, or per second on a GPU."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import limit
from agreement import distance
from cases import Case
from contenders import in_turns, whole_run, with_stock_flower
from copying import work_of
from loop import clipped_backward, federate
from table import Table, speed


def against_rival(table: Table, case: Case, device: str) -> None:
    with TemporaryDirectory() as folder:
        experiment = case.experiment(Path(folder), device)
        work = work_of(experiment, case.twin)
        ours, theirs = in_turns(experiment, work, "fedlab", case.rival, wall=device == "cuda")
    if experiment.privacy:
        apart = private_distance(case, device)
    else:
        apart = distance(work, ours.weights, theirs.weights)
    least = limit.update_seconds(work)
    # Past the limit, fedlab has left the loop's FLOPs out, and a share would mean nothing.
    shares = [one.speed * least for one in (ours, theirs)]
    table.row(
        {
            "Model": case.title,
            "Steps × batch": f"{case.data.rows / case.batch_size:g} × {case.batch_size}",
            "fedlab": speed(ours.speed),
            "Loop": speed(theirs.speed),
            "Ratio": f"**{ours.ratio_to(theirs):.2f}**",
            "Share of the limit": " / ".join(f"{s:.0%}" if s < 1 else "–" for s in shares),
            "Distance": table.checked(case.title, apart),
            "Peak MB": f"{ours.peak_mb:,.0f}",
        }
    )


def private_distance(case: Case, device: str) -> float:
    """No rival can repeat the timed run's noise and batches, so a run without them is compared."""
    with TemporaryDirectory() as folder:
        experiment = case.without_noise().experiment(Path(folder), device)
        work, ours = work_of(experiment, case.twin), whole_run(experiment).weights
    if case.rival == "loop":
        theirs = federate(copy.deepcopy(work), lambda updates: None, clipped_backward)
    else:
        theirs = in_turns(experiment, work, case.rival, wall=False)[0].weights
    return distance(work, ours, theirs)


def alone(table: Table, case: Case, device: str) -> None:
    with TemporaryDirectory() as folder:
        experiment = case.experiment(Path(folder), device)
        (ours,) = in_turns(experiment, None, "fedlab", wall=device == "cuda")
    table.row({"Model": case.title, "fedlab": speed(ours.speed), "Peak MB": f"{ours.peak_mb:,.0f}"})


def against_frameworks(table: Table, case: Case) -> None:
    """Stock Flower is many processes, so it runs afterwards, on 2 cores and by the wall clock."""
    with TemporaryDirectory() as folder:
        experiment = case.experiment(Path(folder))
        work = work_of(experiment, case.twin)
        ours, pfl = in_turns(experiment, work, "fedlab", "pfl", wall=False)
    for name, theirs in (("pfl", pfl), ("stock Flower, 2 cores", with_stock_flower(work))):
        table.comparison(case.title, ours, name, theirs, work)
