"""Vowpal Wabbit's text format for contextual bandits, with one line or several for each event.

Its own parser hashes names away, names no line, and goes on after a bad probability.
"""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from scipy.sparse import csr_array

from fedlab.base.text import lines_of, read_rows_text, read_start
from fedlab.core import Column, InputError, Table
from fedlab.data.readers.cells import CellError
from fedlab.data.table import MAX_COLUMNS

MAX_ARMS = 10_000

_NUMBER = re.compile(r"[+-]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][+-]?\d++)?", re.ASCII)
_ALMOST_A_NUMBER = re.compile(r"(?i)[+-]?(?:\d++,\d++|nan|inf(?:inity)?)|")
_SIGNATURE = re.compile(
    rb"(?m)^(?:shared[ \t]+|(?:[\d.:-]++[ \t])*?\d+:[-\d.]+:[\d.]+[ \t][^|\n]*)\|"
)


@dataclass
class Event:
    line: int
    """Where its label stands."""
    features: dict[str, float]
    action: str
    cost: float
    probability: float
    """NaN if it is missing, as is a cost."""
    offered: list[str]
    """The arms that could be played. Empty if all could."""
    tag: str


@dataclass
class _Line:
    number: int
    words: list[str]
    tag: str
    features: str

    @property
    def is_shared(self) -> bool:
        return self.words[:1] == ["shared"] or (not self.words and self.tag == "shared")


@dataclass
class _Contexts:
    """Collects the features of events as sparse rows."""

    places: dict[str, int] = field(default_factory=dict)
    indices: array = field(default_factory=lambda: array("i"))
    values: array = field(default_factory=lambda: array("d"))
    ends: list[int] = field(default_factory=lambda: [0])

    def add(self, features: dict[str, float]) -> None:
        places = self.places
        self.indices.extend([places.setdefault(name, len(places)) for name in features])
        self.values.extend(features.values())
        self.ends.append(len(self.values))

    def table(self, source: str) -> Table:
        shape = len(self.ends) - 1, len(self.places)
        values = csr_array((self.values, self.indices, self.ends), shape)
        # By name, so that the order of the events does not decide the order of the inputs.
        names = sorted(self.places)
        values = values[:, [self.places[name] for name in names]]
        values.sort_indices()
        return Table(values, [*map(Column, names)], source=source, open_ended=True)


def looks_like_vw(path: Path) -> bool:
    text = read_start(path).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    return bool(_SIGNATURE.search(text.replace(b"\r", b"\n")))


def read_vw(path: Path, arm_feature: str | None) -> tuple[Table, list[Event]]:
    """The contexts, and the events without them. `arm_feature` names the arm of an action line."""
    text, contexts, events, arms = read_rows_text(path), _Contexts(), [], set[str]()
    try:
        if _is_multiline(text):
            found = (_multiline_event(block, arm_feature) for block in _blocks(text))
        else:
            found = (_plain_event(line) for block in _blocks(text) for line in block)
        for event in found:
            contexts.add(event.features)
            event.features = {}
            events.append(event)
            arms.update([event.action, *event.offered])
            if len(contexts.places) > MAX_COLUMNS:
                raise CellError(event.line, f"there are more than {MAX_COLUMNS:,} features")
            if len(arms) > MAX_ARMS:
                raise CellError(
                    event.line,
                    f"there are more than {MAX_ARMS:,} arms. If an action's features change from "
                    "event to event, set data.action to the one that names it",
                )
    except CellError as error:
        raise InputError(f"{path}, line {error.row}: {error}.") from None
    table = contexts.table(str(path))
    if titles := _title_lines(text):
        which = f"line {titles[0]}" if len(titles) == 1 else f"lines {titles[0]} to {titles[-1]}"
        table.notes.append(f"{path.name}: Took {which} for a title.")
    return table, events


def parse_features(text: str) -> dict[str, float]:
    """`|space:2 a b:3 c:x` gives space^a = 2, space^b = 6 and space^c=x = 2. Repeats add up."""
    features: dict[str, float] = {}
    for part in text.split("|")[1:]:
        words, prefix, scale, unnamed = part.split(), "", 1.0, 0
        if words and not part[0].isspace():
            space, colon, factor = words.pop(0).partition(":")
            prefix, scale = f"{space}^" * bool(space), _number(factor) if colon else 1.0
        for name in words:
            value = scale
            if ":" in name:
                name, _, given = name.partition(":")
                if not name:
                    name, unnamed = str(unnamed), unnamed + 1
                if _NUMBER.fullmatch(given) or _ALMOST_A_NUMBER.fullmatch(given):
                    value *= _number(given)
                else:
                    name = f"{name}={given}"
            features[prefix + name] = features.get(prefix + name, 0.0) + value
    if not max(map(abs, features.values()), default=0) < 3e38:
        raise ValueError("a feature's value is too large")
    return features


def _number(text: str) -> float:
    if not _NUMBER.fullmatch(text) or abs(float(text)) > 3e38:
        raise ValueError(f"'{text[:40]}' after a colon is not a number such as 0.5")
    return float(text)


def _title_lines(text: str) -> list[int]:
    """The lines above the first event that are neither empty nor comments."""
    first = next(_blocks(text), None)
    above = islice(lines_of(text), first[0].number - 1 if first else 0)
    return [number for number, line in enumerate(above, 1) if line.strip()[:1] not in ("", "#")]


def _blocks(text: str) -> Iterator[list[_Line]]:
    """The lines between empty ones. A shared line also starts a block."""
    block: list[_Line] = []
    begun = False
    for number, content in enumerate(lines_of(text), 1):
        head, bar, rest = content.partition("|")
        if head.lstrip().startswith("#") or not (begun or bar or re.match(r"\s*\d+:", head)):
            continue  # a comment, or a title
        begun, words = True, head.split()
        tagged = words and (words[-1].startswith("'") or (bar and not head[-1].isspace()))
        tag = words.pop().removeprefix("'") if tagged else ""
        line = _Line(number, words, tag, bar + rest)
        if block and (line.is_shared or not content.strip()):
            yield block
            block = []
        if content.strip():
            block.append(line)
    if block:
        yield block


def _is_multiline(text: str) -> bool:
    """Without a shared line, it shows in blocks of several lines that have one label each."""
    if re.search(r"(?m)^[ \t]*shared\b[^|\n]*\|", text):
        return True
    several = False
    for block in _blocks(text):
        if sum(bool(line.words) for line in block) > 1:
            return False
        several |= len(block) > 1
    return several


def _plain_event(line: _Line) -> Event:
    """`3:1:0.5 | ...`, or `1 3:1:0.5 4 | ...` where only some arms could be played."""
    labels = [_label(word, line) for word in line.words]
    played = [label for label in labels if not math.isnan(label[2])]
    if len(played) > 1:
        raise CellError(line.number, "several actions have a probability, but one is played")
    if not labels:
        raise CellError(line.number, _no_label(line.tag))
    offered = [label[0] for label in labels] if len(labels) > 1 else []
    return Event(line.number, _features(line), *(played or labels)[0], offered, line.tag)


def _multiline_event(block: list[_Line], arm_feature: str | None) -> Event:
    shared, actions = (block[0], block[1:]) if block[0].is_shared else (None, block)
    played = [line for line in actions if line.words]
    if not played:
        tag = next((line.tag for line in actions if ":" in line.tag), "")
        raise CellError(block[0].number, _no_label(tag))
    if len(played) > 1 or len(played[0].words) > 1:
        raise CellError(
            played[-1].number, "the event has a second label. An empty line ends an event"
        )
    names: dict[str, _Line] = {}
    for line in actions:
        if (twin := names.setdefault(_arm_name(line, arm_feature), line)) is not line:
            raise CellError(line.number, f"it offers the same arm as line {twin.number}")
    (line,) = played
    _, cost, probability = _label(line.words[0], line)
    context, tag = (
        _features(shared) if shared else {},
        shared.tag if shared and shared.words else "",
    )
    action = _arm_name(line, arm_feature)
    return Event(line.number, context, action, cost, probability, [*names], tag or line.tag)


def _arm_name(line: _Line, arm_feature: str | None) -> str:
    """An action line's position may change from event to event, so its features identify it."""
    if arm_feature is None:
        features = sorted(_features(line).items())
        if not features:
            raise CellError(line.number, "the action has no features, so nothing identifies it")
        return " ".join(name if value == 1 else f"{name}:{value!r}" for name, value in features)
    if found := re.search(rf"\s{re.escape(arm_feature)}[=:]([^\s|]+)", line.features):
        return found[1]
    raise CellError(line.number, f"the action has no feature {arm_feature}=... Check data.action")


def _label(word: str, line: _Line) -> tuple[str, float, float]:
    action, *numbers = word.split(":")
    if not re.fullmatch("[0-9]{1,9}", action) or len(numbers) > 2:
        raise CellError(line.number, f"'{word[:40]}' is not action:cost:probability")
    try:
        cost, probability = (_number(n) if n else math.nan for n in [*numbers, "", ""][:2])
    except ValueError as error:
        raise CellError(line.number, str(error)) from None
    return str(int(action)), cost, probability


def _features(line: _Line) -> dict[str, float]:
    try:
        return parse_features(line.features)
    except ValueError as error:
        raise CellError(line.number, str(error)) from None


def _no_label(tag: str) -> str:
    hint = f". '{tag[:40]}' touches the bar, which makes it a tag: put a space between"
    return "the event has no action:cost:probability" + hint * (":" in tag)
