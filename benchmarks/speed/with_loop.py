"""The plain loop as a contender."""

from pathlib import Path

from loop import federate
from turns import EndRound, serve
from work import Weights, Work

from fedlab.base.process import tune_process


def train(source: Path, end_round: EndRound) -> Weights:
    tune_process(threads=1)  # the same allocator settings as fedlab
    return federate(Work.load(source), end_round)


if __name__ == "__main__":
    serve(train)
