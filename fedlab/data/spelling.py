"""Which spellings are one value: Male and male, 2 and 2.0, Y and yes.

A table keeps the spellings of its files. They become one in the schema, so that a stored schema
that tells them apart still finds each of them.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from .names import folded, is_affirmative, is_negative

_NUMBER = re.compile(r"(?:\+|(-))?(\d+)(?:\.(\d*)|,(\d\d?))?", re.ASCII)
_WORDS = {"y": "yes", "n": "no", "t": "true", "f": "false", "pos": "positive", "neg": "negative"}
_OPPOSITES = {"yes": "no", "true": "false", "positive": "negative", "1": "0"}


def plain_number(name: str) -> str | None:
    """The shortest spelling of a number, such as 2.5 for 02.50. None for other text."""
    if not (match := _NUMBER.fullmatch(name)):
        return None
    fraction = (match[3] or match[4] or "").rstrip("0")
    return (match[1] or "") + (match[2].lstrip("0") or "0") + ("." + fraction if fraction else "")


def has_case_twins(names: Collection[str]) -> bool:
    """Whether the letter case tells some of these apart, as with the genotypes AA and Aa."""
    return len({folded(name) for name in names}) < len(names)


def has_number_twins(names: Collection[str]) -> bool:
    """Whether zeros tell some of these apart, as with the codes 250.1 and 250.10, or 7 and 007."""
    numbers = {name: number for name in names if (number := plain_number(name))}
    whole = not any("." in number for number in numbers.values())
    written = {re.sub(r"^\+|[.,]0*$" if whole else r"^\+|[.,]0$", "", name) for name in numbers}
    return len({*numbers.values()}) < len(written)


def usual_spellings(
    counts: Mapping[str, int], case_twins: bool, number_twins: bool
) -> dict[str, str]:
    """For each name, the most common spelling of its value."""
    keys = {name: _key(name, case_twins, number_twins) for name in counts}
    answers = _answers({*keys.values()})
    keys = {name: answers.get(key, key) for name, key in keys.items()}
    usual: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], len(name), name)):
        usual.setdefault(keys[name], name)
    return {name: usual[key] for name, key in keys.items()}


def value_keys(names: Sequence[str], *lists: Collection[str]) -> dict[str, str]:
    """Equal keys for names that differ only in case or zeros, unless one of `lists` has such."""
    twins = any(map(has_case_twins, lists)), any(map(has_number_twins, lists))
    return {name: _key(name, *twins) for name in names}


def _key(name: str, case_twins: bool, number_twins: bool) -> str:
    if number := plain_number(name):
        return re.sub(r"[.,]0$", "", name) if number_twins else number
    return name if case_twins else folded(name)


def _answers(keys: set[str]) -> dict[str, str]:
    """Those keys that spell yes or no another way. The codes f, n and t, or −1, 0 and 1, do not."""
    words = {key: _WORDS.get(key, key) for key in keys}
    if "-1" in keys and "0" not in keys:
        words["-1"] = "0"
    yes = {word for word in words.values() if word in _OPPOSITES}
    if {*words.values()} == yes | {_OPPOSITES[word] for word in yes}:
        return {key: "yes" if word in yes else "no" for key, word in words.items()}
    # Beside other values, such as "unknown", only a word and its own abbreviation are one.
    paired = {word for pair in _OPPOSITES.items() if keys >= {*pair} for word in pair}
    return {key: word for key, word in words.items() if key in _WORDS and word in paired}


def are_answers(names: Collection[str]) -> bool:
    """Whether each of these is a yes or a no."""
    return all(is_affirmative(name) or is_negative(name) for name in names)


def places_among(own: Sequence[str], agreed: Sequence[str]) -> list[int]:
    """Where each name stands in `agreed`, by its spelling or else by its value. −1 if nowhere."""
    exact = {name: index for index, name in enumerate(agreed)}
    if all(name in exact for name in own):
        return [exact[name] for name in own]
    alike = {folded(name): index for index, name in enumerate(agreed)}
    twins = has_number_twins(agreed)
    by_value = {_key(name, False, twins): index for index, name in enumerate(agreed)}
    answers = _answer_places(own, agreed)
    return [
        exact.get(name, alike.get(folded(name), by_value.get(_key(name, False, twins), answer)))
        for name, answer in zip(own, answers, strict=True)
    ]


def _answer_places(own: Sequence[str], agreed: Sequence[str]) -> list[int]:
    sides = Counter(is_affirmative(name) - is_negative(name) for name in agreed)
    if sides[1] != 1 or sides[-1] != 1:
        return [-1] * len(own)
    yes = next(index for index, name in enumerate(agreed) if is_affirmative(name))
    no = next(index for index, name in enumerate(agreed) if is_negative(name))
    words = {index: _WORDS.get(folded(agreed[index]), folded(agreed[index])) for index in (yes, no)}
    only_answers = len(agreed) == 2 and are_answers(own)

    def place(name: str) -> int:
        if not are_answers([name]):
            return -1
        found = yes if is_affirmative(name) else no
        if plain_number(name) and plain_number(agreed[found]):  # −1 is not 0
            return -1
        same_word = _WORDS.get(folded(name), folded(name)) == words[found]
        return found if only_answers or same_word else -1

    return [place(name) for name in own]


def recode(codes: np.ndarray, own: Sequence[str], agreed: Sequence[str]) -> np.ndarray:
    """Positions in `own` as positions in `agreed`, with −1 for missing or unknown."""
    mapping = np.array([*places_among(own, agreed), -1])
    return mapping[np.nan_to_num(codes, nan=-1).astype(np.int64)]
