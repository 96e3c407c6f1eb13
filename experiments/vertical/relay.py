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

from .experiment import Vertical
from .holdings import TEST, TRAIN, VALIDATION

PARTIES_FILE = "parties.json"


def join(descriptions: list[Tree]) -> Tree:
    """The rows that all parties have, in the order of their keys, and who holds the labels."""
    parties = {k: own for node in descriptions for k, own in node["parties"].items()}
    holders = [number for number in sorted(parties) if parties[number]["parts"] is not None]
    if len(holders) != 1:
        who = " and ".join(parties[number]["name"] for number in holders) or "none"
        raise InputError(f"one party must have the column of data.label, but it is in {who}.")
    keys = reduce(np.intersect1d, (own["keys"] for own in parties.values()))
    parts = parties[holders[0]]["parts"][np.isin(parties[holders[0]]["keys"], keys)]
    if not (parts == TRAIN).any():
        raise InputError("no training row is in all parties' files. Check split.id.")
    return {
        "keys": keys,
        "parts": parts.astype(np.int8),
        "holder": holders[0],
        "columns": next((node["columns"] for node in descriptions if "columns" in node), None),
        "rows": {parties[k]["name"]: len(parties[k]["keys"]) for k in sorted(parties)},
    }


class Relay(ServerHalf[Vertical]):
    """A round is `train.epochs` passes, and a batch is two exchanges."""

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
        joined, everyone = len(self._agreed["keys"]), range(self.experiment.population)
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
