"""The benchmark's work in pfl. It runs in the benchmark's second environment."""

from itertools import count
from pathlib import Path

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from turns import EndRound, serve
from work import Weights, Work


class Network(torch.nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.layers, self._loss = work.network, work.loss

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self._loss(self.layers(inputs), targets)

    def metrics(self, inputs: torch.Tensor, targets: torch.Tensor) -> dict:
        return {}


def train(source: Path, end_round: EndRound) -> Weights:
    work = Work.load(source)
    network, per_round = Network(work), len(work.rounds[0])
    updates = [update for cohort in work.rounds for update in cohort]

    class Turns(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            end_round(per_round)
            return False, Metrics()

    def dataset(place: int) -> Dataset:
        update = updates[place]
        work.seed_dropout(update)  # pfl trains each user as soon as it has the data
        return Dataset((work.inputs[update.rows], work.targets[update.rows]))

    users = FederatedDataset(dataset, count().__next__)
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=len(work.rounds),
            evaluation_frequency=len(work.rounds) + 1,
            train_cohort_size=per_round,
            val_cohort_size=0,
        ),
        SimulatedBackend(users, users, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(network, work.optimizer, torch.optim.SGD(network.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=work.lr, local_batch_size=work.batch_size
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Turns()],
        send_metrics_to_platform=False,
    )
    return work.weights()


if __name__ == "__main__":
    serve(train)
