"""The entries of one log file: checked, and joined with their late rewards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedlab.core import InputError, Table, suggest
from fedlab.data.names import is_affirmative, is_negative
from fedlab.data.readers.cells import number

LEAST_PROBABILITY = 1e-12

Repeats = Literal["refuse", "sum", "first", "last"]


@dataclass
class Entries:
    table: Table
    """The contexts, with the action as their label."""
    probabilities: np.ndarray
    rewards: np.ndarray
    """NaN where there is none yet."""
    offered: Sequence[list[str]]
    """The arms that each event could have played, where not all could."""
    ids: Sequence[str] = ()

    def check_decisions(self) -> None:
        table, p = self.table, self.probabilities
        if (absent := np.isnan(table.column(table.labels[0])[1])).any():
            raise fault(table, absent, "the action is missing. Fill it in")
        if (absent := np.isnan(p)).any():
            raise fault(
                table,
                absent,
                "the probability is missing. Every event needs the probability with which its "
                "action was drawn",
            )
        if (bad := (p < LEAST_PROBABILITY) | (p > 1)).any():
            raise fault(
                table,
                bad,
                f"the probability is {p[bad][0]:g}, but that of a played action is above 0 and at "
                "most 1",
            )

    def join(self, late: Table, ids: Sequence[str], rewards: np.ndarray, repeats: Repeats) -> str:
        """A late reward replaces the logged one. Returns what to tell the user."""
        row_of: dict[str, int] = {}
        for row, event in enumerate(self.ids):
            if not event:
                raise fault(self.table, row, "the event id is missing, and late rewards need it")
            if (earlier := row_of.setdefault(event, row)) != row:
                twice = f"the event '{event[:40]}' is also in {place(self.table, earlier)}"
                raise fault(self.table, row, twice)
        if (absent := np.isnan(rewards) | np.array([not event for event in ids], bool)).any():
            raise fault(late, absent, "the event id or the reward is missing")
        first: dict[str, int] = {}
        for row, event in enumerate(ids):
            if event not in row_of:
                continue
            if (earlier := first.setdefault(event, row)) == row or repeats == "last":
                self.rewards[row_of[event]] = rewards[row]
            elif repeats == "sum":
                self.rewards[row_of[event]] += rewards[row]
            elif repeats == "refuse":
                raise fault(
                    late,
                    row,
                    f"the event '{event[:40]}' already has a reward in {place(late, earlier)}. "
                    'Set data.repeated_rewards to "sum", "first" or "last"',
                )
        if len(ids) and not first:
            raise InputError(
                f"no event of {late.source} is in {self.table.source}: their first ids are "
                f"'{ids[0][:40]}' and '{self.ids[0][:40]}'. Check data.event."
            )
        note = f"{len(first):,} of {len(row_of):,} events got a late reward."
        if strays := sum(event not in row_of for event in ids):
            note += f" Left out {strays:,} rewards for events that are not in the log."
        return note

    def settle_rewards(self, default: float | None) -> None:
        absent = np.isnan(self.rewards)
        if default is not None:
            self.rewards[absent] = default
        elif absent.any():  # leaving them out would bias every estimate
            raise fault(
                self.table,
                absent,
                "the event has no reward. If none means that nothing was earned, set "
                "data.default_reward=0",
            )

    def check_rewards(self, low: float, high: float) -> None:
        if (outside := (self.rewards < low) | (self.rewards > high)).any():
            wanted = f"[{self.rewards.min():g},{self.rewards.max():g}]"
            raise fault(
                self.table,
                outside,
                f"the reward is {self.rewards[outside][0]:g}, outside {low:g} to {high:g}. "
                f"Set data.reward_range to what can occur, such as {wanted}",
            )


def require_column(table: Table, name: str, key: str) -> str:
    """The column's name as the file spells it."""
    if not table.has(name):
        hint = suggest(name, table.names)
        raise InputError(f"{table.source} has no column '{name}'. Set data.{key}. {hint}")
    return table.select([name]).names[0]


def numbers_in(table: Table, name: str, yes_or_no: bool = False) -> np.ndarray:
    """A column that must hold numbers, with NaN where one is missing."""
    column, values = table.column(name)
    if column.categories is None:
        return values.copy()
    meanings = [
        float(is_affirmative(text))
        if yes_or_no and (is_affirmative(text) or is_negative(text)) and text != "-1"
        else number(text, ".")
        for text in column.categories
    ]
    read = np.array([*meanings, np.nan])[np.nan_to_num(values, nan=-1).astype(np.int64)]
    if (wordy := ~np.isfinite(read) & ~np.isnan(values)).any():
        text = column.categories[int(values[wordy][0])]
        raise fault(table, wordy, f"'{column.name}' holds '{text[:40]}', which is not a number")
    return read


def place(table: Table, row: int) -> str:
    return f"line {table.lines[row]}" if len(table.lines) else f"row {row + 1}"


def fault(table: Table, rows: np.ndarray | int, problem: str) -> InputError:
    """An error that names the first of the marked rows."""
    found = np.flatnonzero(rows) if isinstance(rows, np.ndarray) else [rows]
    more = f" (and {len(found) - 1:,} more)" * (len(found) > 1)
    return InputError(f"{table.source}, {place(table, found[0])}{more}: {problem}.")
