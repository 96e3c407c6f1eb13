"""The server half. It joins the parties' rows, and passes their messages on. It holds no model."""

import json
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import numpy as np
from torch import Tensor

from fedlab.core import (
    Call,
    Federation,
    InputError,
    Metrics,
    Overview,
    Schema,
    ServerHalf,
    Tree,
    find,
    generator,
    review_learning,
)
from fedlab.server import private_join

from .experiment import Vertical
from .holdings import TEST, TRAIN, VALIDATION
from .network import PARTIES_FILE


def join(descriptions: list[Tree]) -> Tree:
    """The rows that all parties have, and who holds the labels.

    Rows go by each party's `places` after a private join, and otherwise by their `keys`.
    """
    parties = _parties(descriptions)
    holder = parties[number := _holder(parties)]
    if "places" in holder:
        found: Tree = {"places": {k: own["places"] for k, own in parties.items()}}
        parts, rows = holder["parts"][holder["places"]], [own["rows"] for own in parties.values()]
    else:
        found = {"keys": reduce(np.intersect1d, (own["keys"] for own in parties.values()))}
        parts = holder["parts"][np.isin(holder["keys"], found["keys"])]
        rows = [len(own["keys"]) for own in parties.values()]
    if not (parts == TRAIN).any():
        raise InputError("no training row is in all parties' files. Check split.id.")
    return found | {
        "parts": parts.astype(np.int8),
        "holder": number,
        "columns": next((node["columns"] for node in descriptions if "columns" in node), None),
        "rows": dict(zip((own["name"] for own in parties.values()), rows, strict=True)),
    }


def _parties(descriptions: list[Tree]) -> dict[int, Tree]:
    found = {number: own for node in descriptions for number, own in node["parties"].items()}
    return dict(sorted(found.items()))


def _holder(parties: dict[int, Tree]) -> int:
    holders = [number for number, own in parties.items() if own["parts"] is not None]
    if len(holders) != 1:
        who = " and ".join(parties[number]["name"] for number in holders) or "none"
        raise InputError(f"one party must have the column of data.label, but it is in {who}.")
    return holders[0]


class Relay(ServerHalf[Vertical]):
    """A round is `train.epochs` passes, and a batch is two exchanges."""

    def negotiate(self, descriptions: list[Tree], federation: Federation) -> list[Tree]:
        parties = _parties(descriptions)
        if all("keys" in own for own in parties.values()):
            return descriptions
        if old := [own["name"] for own in parties.values() if "keys" in own]:
            raise InputError(f"{old[0]} cannot join privately, as the others do. Start a new run.")
        public_keys = {number: own["public_key"] for number, own in parties.items()}
        places = private_join(federation, "join", public_keys, _holder(parties))
        return [{"parties": {k: own | {"places": places[k]} for k, own in parties.items()}}]

    def agree(self, descriptions: list[Tree]) -> Tree:
        return join(descriptions)

    def prepare(self, agreed: Tree) -> None:
        self._agreed, self._holder = agreed, agreed["holder"]
        self._others = [k for k in range(self.experiment.population) if k != self._holder]
        self._weights: dict[str, Tensor] = {}
        self._constant: Metrics = {}

    def overview(self) -> Overview:
        """The relay knows which rows the parties share, but nothing of their values."""
        rows, columns = self._agreed["rows"], self._agreed["columns"]
        train, validate, test = np.bincount(self._agreed["parts"], minlength=3).tolist()
        facts = {
            "Rows": f"{train + validate + test:,} that all parties have; {train:,} train, "
            f"{validate:,} validate, {test:,} test",
            "Parties": f"{self.experiment.population:,}; party {self._holder} has the labels",
        }
        if columns:
            sizes = sorted(map(len, columns))
            facts["Columns"] = f"{sum(sizes):,}, from {sizes[0]:,} to {sizes[-1]:,} for each party"
        else:
            facts["Files"] = f"from {min(rows.values()):,} to {max(rows.values()):,} rows each"
        return Overview(facts)

    def start(self) -> Tree:
        return {"columns": self._agreed["columns"]}

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        total, last, gradients = 0.0, None, dict[int, Tensor]()
        for rows in (batches := self.batches(federation.round)):
            others = self._embeddings(federation, {"rows": rows, "last": last}, gradients)
            call = Call("learn", [self._holder], {"rows": rows, "others": others}, gather=True)
            learnt = federation.call(call).each[self._holder]
            total, last, gradients = total + learnt.metrics["loss"], rows, learnt.values
        self._embeddings(federation, {"rows": rows[:0], "last": last}, gradients)
        due = federation.round % self.experiment.evaluate_every == 0
        scores = self._scores(federation) if due else {}
        return state, {"train_loss": total / sum(map(len, batches))} | scores

    def batches(self, round: int) -> list[np.ndarray]:
        train, rows = self.experiment.train, np.flatnonzero(self._agreed["parts"] == TRAIN)
        rng, size = generator(self.experiment.seed, "batches", round), train.batch_size or len(rows)
        orders = (rng.permutation(rows) for _ in range(train.epochs))
        return [order[at : at + size] for order in orders for at in range(0, len(rows), size)]

    def model(self, state: Tree) -> Mapping[str, Tensor]:
        return self._weights

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        joined, everyone = len(self._agreed["parts"]), range(self.experiment.population)
        for name, rows in self._agreed["rows"].items():
            if rows > joined:
                federation.note(f"Left out {rows - joined:,} rows of {name} that another lacks.")
        call = Call("hand_in", everyone, gather=True, quorum=len(everyone), read_only=True)
        parts = {k: one.values for k, one in federation.call(call).each.items() if one.values}
        for number, own in parts.items():
            self._weights |= {f"party{number}.{k}": v for k, v in own["weights"].items()}
        if parts:
            schemas = json.dumps([own["schema"] for own in parts.values()])
            (folder / PARTIES_FILE).write_text(schemas, encoding="utf-8")
            schema = Schema.from_tree(parts[self._holder]["schema"])
            self._constant = find("task", schema.task)().fitted(schema).constant_scores(schema)
        return self._scores(federation) | {"joined_rows": joined}

    def review(self, history: list[Metrics]) -> list[str]:
        return review_learning(history, self._constant, (self._agreed["parts"] == TEST).sum())

    def _embeddings(
        self, federation: Federation, payload: Tree, gradients: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        everyone, scoring = len(self._others), gradients is None
        options: Tree = {"gather": True, "quorum": everyone, "read_only": scoring}
        reply = federation.call(Call("embed", self._others, payload, gradients or {}, **options))
        return {number: update.values["embedding"] for number, update in reply.each.items()}

    def _scores(self, federation: Federation) -> Metrics:
        found: Metrics = {}
        for name, part in (("validation", VALIDATION), ("test", TEST)):
            if len(rows := np.flatnonzero(self._agreed["parts"] == part)):
                payload = {"rows": rows, "others": self._embeddings(federation, {"rows": rows})}
                call = Call("score", [self._holder], payload, gather=True, read_only=True)
                found |= {f"{name}_{k}": v for k, v in federation.call(call).metrics.items()}
        return found
