"""A run ends with several calls that score one model. A node passes over its rows only once."""

from collections.abc import Iterator
from copy import copy, deepcopy

import torch

from fedlab.core import Groups, Tensors
from fedlab.protocol.updates import Dropped
from fedlab.protocol.workload import Request

from ..training.evaluation import Evaluator, Scored


class FinalScores:
    def __init__(self) -> None:
        self._asked: object = None
        self._model = Tensors()
        self._found: list[Scored | Dropped] = []

    def of(
        self, evaluator: Evaluator, request: Request, with_statistics: bool
    ) -> Iterator[Scored | Dropped]:
        model = request.payload["model"]
        asked = evaluator.split, [*request.clients], [*model], bool(evaluator.statistics)
        if asked != self._asked or not all(map(torch.equal, model.values(), self._model.values())):
            self._found = [*evaluator.run(request)]
            self._asked, self._model = asked, model
        for found in map(copy, self._found):
            if isinstance(found, Scored):  # which its receiver changes
                found.metrics = dict(found.metrics)
                found.statistics = deepcopy(found.statistics) if with_statistics else Groups()
            yield found
