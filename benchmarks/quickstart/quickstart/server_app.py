import time

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from quickstart.task import Net

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context):
    config, ends = context.run_config, []
    torch.manual_seed(0)
    # Flower starts the server before all nodes are there, and the first round would miss some.
    while len(list(grid.get_node_ids())) < config["min-nodes"]:
        time.sleep(0.1)
    result = FedAvg(fraction_evaluate=config["fraction-evaluate"]).start(
        grid=grid,
        initial_arrays=ArrayRecord(Net().state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
        evaluate_fn=lambda round, arrays: ends.append(time.perf_counter()),
    )
    if config["result"]:
        losses = [scores["eval_loss"] for scores in result.evaluate_metrics_clientapp.values()]
        weights = result.arrays.to_torch_state_dict()
        torch.save({"weights": weights, "eval_loss": losses, "ends": ends}, config["result"])
