"""Writes the run folder of an app, from the messages that pass between its two halves."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, Message

from fedlab.base.errors import RunError
from fedlab.protocol.config import to_toml
from fedlab.protocol.run_folder import write_atomically
from fedlab.server.job import Job
from fedlab.server.loop import MAX_NOTES

from . import replies, runtime

FAILED_ROUNDS = 3
"""After so many rounds in a row in which every client fails, the run stops."""
_SUMMARY_EVERY_S = 5.0


@dataclass
class Round:
    stated: str | None = None
    types: set[str] = field(default_factory=set)
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    server: dict[str, float] = field(default_factory=dict)
    answered: set[str] = field(default_factory=set)
    """The categories of message, such as train, that some client has answered."""
    reasons: dict[str, str] = field(default_factory=dict)
    """For each category, why its first client failed."""
    dropped: set[int] = field(default_factory=set)

    def goes_on_with(self, stated: str | None, types: set[str]) -> bool:
        if stated is not None and self.stated is not None:
            return stated == self.stated
        return not types & self.types

    def all_failed(self, category: str) -> str | None:
        return None if category in self.answered else self.reasons.get(category)

    def failure(self) -> str | None:
        """Why the round did nothing: all its training failed, or all else if it had none."""
        if "train" in self.reasons or self.answered:
            return self.all_failed("train")
        return next(iter(self.reasons.values()), None)


class Recorder:
    def __init__(self, job: Job, workers: int) -> None:
        self._job, self._folder, self._workers = job, job.folder, workers
        self._round: Round | None = None
        self._rounds, self._failed_rounds = 0, 0
        self._failure: str | None = None
        self._unscored: str | None = None
        self._counts = Counter(client_updates=0, bytes_up=0, bytes_down=0)
        self._latest: dict[str, float] = {}
        self._notes: dict[str, None] = {}
        self._reasons: set[str] = set()
        self._arrays: ArrayRecord | None = None
        self._clock_zero: float | None = None
        self._summary_due = 0.0

    def start(self, rounds: int) -> None:
        write_atomically(self._folder.config, to_toml(self._job.experiment).encode())
        self._folder.cut_metrics(0)
        self._summarize("interrupted")  # what stands if the process is killed
        for observer in self._job.observers:
            observer.on_start(self._job.experiment, self._folder.path, 0, rounds)

    def sending(self, messages: list[Message]) -> None:
        self._clock_zero = self._clock_zero or time.perf_counter()
        if _is_set_up(messages):
            return
        stated = replies.stated_round(messages[0])
        types = {message.metadata.message_type for message in messages}
        if self._round and not self._round.goes_on_with(stated, types):
            self._close_round()
        if self._failed_rounds >= FAILED_ROUNDS:
            raise RunError(f"every client failed in {FAILED_ROUNDS} rounds: {self._failure}")
        self._round = self._round or Round()
        self._round.stated = self._round.stated or stated
        self._round.types |= types
        categories = set(map(replies.category, messages))
        if "train" in categories:
            self._arrays = None  # whatever was known is about to be outdated
        elif categories == {"evaluate"}:
            self._arrays = replies.shared_arrays(messages)

    def received(self, messages: list[Message], answers: list[Message]) -> None:
        round = Round() if _is_set_up(messages) or not self._round else self._round
        for message, reply in zip(messages, answers, strict=True):
            category, node = replies.category(message), message.metadata.dst_node_id
            self._counts["bytes_down"] += replies.array_bytes(message)
            self._counts["bytes_up"] += replies.array_bytes(reply)
            if (reason := replies.failure(reply)) is not None:
                round.reasons.setdefault(category, reason)
                round.dropped.add(node)
                self._note_failure(node, category, reason)
                continue
            round.answered.add(category)
            self._counts["client_updates"] += category == "train"
            metrics, weight = replies.weighted_metrics(reply)
            for name, value in metrics.items():
                if weight > 0:
                    round.sums[name] += weight * value
                    round.weights[name] += weight

    def server_metrics(self, metrics: Mapping[str, Any]) -> None:
        if self._round:
            self._round.server |= replies.prefixed("server", metrics)

    def final_arrays(self, arrays: ArrayRecord) -> None:
        self._arrays = ArrayRecord(dict(arrays))

    def note(self, text: str) -> None:
        if text not in self._notes and len(self._notes) < MAX_NOTES:
            self._notes[text] = None
            for observer in self._job.observers:
                observer.on_note(text)

    def finish(self) -> None:
        """The ServerApp has returned. Raises RunError if its last round did nothing."""
        self._close_round()
        if self._failure:
            raise RunError(f"every client failed in round {self._rounds}: {self._failure}")
        if not self._rounds:
            self.note("The ServerApp sent no message to train, evaluate or query.")
        tensors = replies.as_tensors(self._arrays) if self._arrays else {}
        if tensors:
            self._folder.write_model(tensors)
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise RunError("the final arrays are not finite. Try a lower learning rate.")
        elif self._counts["client_updates"]:
            self.note(
                "There is no model.safetensors: the app has no strategy that returns arrays of "
                "numbers, and sent no shared ones to evaluate after its last training."
            )

    def end(self, status: str, error: str | None) -> None:
        self._close_round()
        self._summarize(status, error)
        for observer in self._job.observers:
            observer.on_end(self._folder.path)

    def _note_failure(self, node: int, category: str, reason: str) -> None:
        if reason not in self._reasons and len(self._reasons) < MAX_NOTES:
            self._reasons.add(reason)
            self.note(f"Client {runtime.partition_of(node)} failed to {category}: {reason}")

    def _close_round(self) -> None:
        round, self._round = self._round, None
        if round is None or not (round.answered or round.reasons):  # or it was interrupted
            return
        self._rounds += 1
        self._failure = round.failure()
        self._failed_rounds = self._failed_rounds + 1 if self._failure else 0
        if any(kind.startswith("evaluate") for kind in round.types):
            self._unscored = round.all_failed("evaluate")
        if self._unscored:  # scores of an earlier round must not pass for the last one's
            self._latest = {k: v for k, v in self._latest.items() if not k.startswith("eval_")}
        means = {name: total / round.weights[name] for name, total in round.sums.items()}
        metrics = {}
        for name, value in (means | round.server).items():
            if math.isfinite(value):
                metrics[name] = value
            else:
                self._latest.pop(name, None)
                self.note(f"{name} is left out of the rounds in which it is not finite.")
        self._latest |= metrics
        line = {"round": self._rounds, **metrics, **self._counts}
        if round.dropped:
            line["dropped_clients"] = len(round.dropped)
        self._folder.append_metrics(line, self._timing()["rounds_s"])
        if time.monotonic() >= self._summary_due:
            self._summarize("interrupted")
        for observer in self._job.observers:
            observer.on_round(line)

    def _timing(self) -> dict[str, float]:
        now = time.perf_counter()
        zero = self._clock_zero or now
        return {"setup_s": zero - self._job.started, "rounds_s": now - zero}

    def _summarize(self, status: str, error: str | None = None) -> None:
        self._summary_due = time.monotonic() + _SUMMARY_EVERY_S
        unscored = f"Every client's last evaluation failed: {self._unscored}"
        self._folder.write_summary(
            {
                "status": status,
                **({"error": error} if error else {}),
                **({"unscored": unscored} if self._unscored else {}),
                "rounds": self._rounds,
                "metrics": self._latest,
                **self._counts,
                "timing": self._timing(),
                "engine": self._job.engine,
                "workers": self._workers,
                "notes": list(self._notes),
            }
        )


def _is_set_up(messages: list[Message]) -> bool:
    """The legacy server's questions for first weights and for properties make no round."""
    return all(replies.category(m) in ("get_parameters", "get_properties") for m in messages)
