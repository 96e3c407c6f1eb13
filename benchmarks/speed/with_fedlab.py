"""fedlab as a contender."""

import math
import tempfile
from pathlib import Path
from unittest.mock import patch

from turns import EndRound, serve
from work import Weights

import fedlab
from fedlab.report import pacing
from fedlab.server.loop import Loop


def train(source: Path, end_round: EndRound) -> Weights:
    play = Loop._round

    # `callback` comes one round late, which would leave two rounds untimed.
    def play_and_end(loop: Loop, *arguments: object) -> None:
        play(loop, *arguments)
        end_round(loop._experiment.clients_in_round())

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Loop, "_round", play_and_end),
        patch.object(pacing, "LEAST_PAUSE_S", math.inf),  # the rival's turns would make it due
    ):
        return fedlab.run(source, out=folder, quiet=True).state_dict()


if __name__ == "__main__":
    serve(train)
