"""Stock Flower: a node for each client, and Flower's own FedAvg.

The benchmark copies the modules that it imports beside it.
"""

import time
from collections.abc import Iterable
from functools import cache

import networks  # noqa: F401 (the stored work names its classes)
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from loop import train_client
from work import Outcome, Work

client = ClientApp()
server = ServerApp()


class NumberedFedAvg(FedAvg):
    """Tells each node that it draws which of the round's clients to play."""

    def configure_train(self, *arguments: object) -> Iterable[Message]:
        messages = list(super().configure_train(*arguments))
        for place, message in enumerate(messages):
            message.content = RecordDict({**message.content, "own": ConfigRecord({"place": place})})
        return messages


@cache
def loaded(path: str) -> Work:
    torch.set_num_threads(1)
    return Work.load(path)


@client.train()
def train(message: Message, context: Context) -> Message:
    work, content = loaded(str(context.run_config["work"])), message.content
    update = work.rounds[content["config"]["server-round"] - 1][content["own"]["place"]]
    work.network.load_state_dict(content["arrays"].to_torch_state_dict())
    train_client(work, update, work.new_optimizer())
    arrays = ArrayRecord(work.network.state_dict())
    metrics = MetricRecord({"num-examples": update.weight})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    work, ends = loaded(str(context.run_config["work"])), []
    rounds, per_round = len(work.rounds), len(work.rounds[0])
    while len(list(grid.get_node_ids())) < work.clients:
        time.sleep(0.5)
    strategy = NumberedFedAvg(fraction_train=per_round / work.clients, fraction_evaluate=0.0)
    result = strategy.start(
        grid,
        ArrayRecord(work.network.state_dict()),
        num_rounds=rounds,
        evaluate_fn=lambda round, arrays: ends.append(time.perf_counter()),
    )
    work.network.load_state_dict(result.arrays.to_torch_state_dict())
    speed = (rounds - 1) * per_round / (ends[-1] - ends[1])  # round 1 waits for Ray to start
    Outcome([speed], work.weights()).save(str(context.run_config["out"]))
