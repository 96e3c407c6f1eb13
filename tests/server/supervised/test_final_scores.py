from kit import SMALL

from fedlab.clients.training.evaluation import Evaluator


def test_the_last_model_is_scored_once(run, monkeypatch):
    rounds, score = [], Evaluator.run

    def counted(self, request, *options):
        rounds.append(request.round)
        return score(self, request, *options)

    monkeypatch.setattr(Evaluator, "run", counted)
    results = run(SMALL, "rounds=2")
    assert rounds.count(3) == 1 and "test_auroc" in results.metrics and results.clients
