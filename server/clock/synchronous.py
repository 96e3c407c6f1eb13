"""A round that waits: for its cohort, for enough of a larger one, or until the deadline."""

import math

from .dispatch import LATE, REPORTS, Dispatcher, Outcome


def wait_for_cohort(dispatcher: Dispatcher, now: int, quorum: int) -> Outcome:
    needed = len(dispatcher.cohort)
    asked = math.ceil(round(needed * dispatcher.clock.over_selection, 6))
    jobs, next_online = dispatcher.start(asked, now)
    if next_online and not jobs:
        jobs, _ = dispatcher.start(asked, now := next_online)
    jobs.sort()
    reports = [job for job in jobs if job.fate == REPORTS][:needed]
    ending = reports if len(reports) == needed else jobs
    end = ending[-1].end if ending else now
    counted = {job.client for job in reports} if len(reports) >= quorum else set()
    lost = [
        job._replace(fate=LATE) if job.fate == REPORTS or job.end > end else job
        for job in jobs
        if job.client not in counted
    ]
    return Outcome(end, reports if counted else [], lost, [])
