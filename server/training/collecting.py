"""The server half for clients that make their own rows."""

from fedlab.core import Federation, Metrics, Tree

from .half import L, LearningServer


class CollectingServer(LearningServer[L]):
    """In each round, `CollectingClients` collect and train under the experiment's strategy."""

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        state, reply = self.train(state, federation, "train")
        means = {name: total / len(reply.accepted) for name, total in reply.metrics.items()}
        return state, means | self.round_metrics(state, reply)
