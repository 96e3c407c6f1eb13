from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from quickstart import task

app = ClientApp()


def _prepare(message, context):
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    partition, batch_size = context.node_config["partition-id"], context.run_config["batch-size"]
    return model, *task.load_data(partition, batch_size, message.content["config"]["server-round"])


@app.train()
def train(message: Message, context: Context):
    model, loader, _ = _prepare(message, context)
    epochs, lr = context.run_config["local-epochs"], message.content["config"]["lr"]
    loss = task.train(model, loader, epochs, lr)
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context):
    model, _, loader = _prepare(message, context)
    loss, accuracy = task.test(model, loader)
    metrics = {"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(loader.dataset)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
