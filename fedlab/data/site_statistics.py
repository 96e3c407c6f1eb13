"""Each site's statistics of each column: from a simulation's rows, or from real sites' censuses."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from fedlab.base.codec import Tree

from .spelling import places_among, usual_spellings
from .table import DATES, Column, Table, as_categories, find_names, spellings_of


@dataclass
class Numbers:
    """A numeric column. Each array has an entry for each site."""

    count: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    ends: np.ndarray | None = None
    """The least and the greatest value, and the rows that hold each. Real sites send none."""
    are_dates: bool = False


@dataclass
class Categories:
    names: list[str]
    counts: np.ndarray
    """By site and category."""


@dataclass
class SiteStatistics:
    sites: list[str]
    """How a message calls each."""
    rows: np.ndarray
    labels: list[str]
    columns: dict[str, Numbers | Categories] = field(default_factory=dict)
    withholds: bool = False
    """Whether a value that is not counted may be too rare to report, and not missing."""


_MOST_CATEGORIES = 1000  # a column with more is free text, in which all sites differ


def of_rows(
    parts: list[tuple[Table, list[np.ndarray]]], sites: list[str], names: list[str]
) -> SiteStatistics:
    """`parts` are tables, each with the rows of some of the sites, of which none is empty."""
    rows = np.array([len(own) for _, groups in parts for own in groups])
    starts, owners = np.cumsum(rows) - rows, np.repeat(np.arange(len(rows)), rows)
    found = SiteStatistics(sites, rows, parts[0][0].labels)
    orders = [np.concatenate(groups) for _, groups in parts]
    places = [find_names(names, table.names) for table, _ in parts]
    for name, *at in zip(names, *places, strict=True):
        if -1 in at:
            continue
        columns = [table.columns[i] for (table, _), i in zip(parts, at, strict=True)]
        values = [t.values_at(i)[o] for (t, _), i, o in zip(parts, at, orders, strict=True)]
        if columns[0].categories:  # a test file's classes may still be numbers
            columns, values = map(list, zip(*map(as_categories, columns, values), strict=True))
        if all(column.categories is None for column in columns):
            numbers = _numbers(np.concatenate(values, dtype=float), starts, owners)
            found.columns[name] = replace(numbers, are_dates=columns[0].notation in DATES)
        elif all(0 < len(column.categories or ()) <= _MOST_CATEGORIES for column in columns):
            found.columns[name] = _categories(columns, values, owners)
    return found


def _numbers(values: np.ndarray, starts: np.ndarray, owners: np.ndarray) -> Numbers:
    def total(terms: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.nan_to_num(terms), starts, dtype=float)

    count = total(~np.isnan(values))
    mean = total(values) / np.maximum(count, 1)
    deviation = np.sqrt(total((values - mean[owners]) ** 2) / np.maximum(count, 1))
    least, most = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    holding = [total(values == end[owners]) for end in (least, most)]
    return Numbers(count, mean, deviation, np.stack([least, most, *holding]))


def _categories(columns: list[Column], codes: list[np.ndarray], owners: np.ndarray) -> Categories:
    """Spellings count as the first table's encoding will take them."""
    usual = spellings_of(columns[0], codes[0])
    names, placed = list(dict.fromkeys(usual.values())), []
    for column, own in zip(columns, codes, strict=True):
        written = [usual.get(name, name) for name in column.categories or ()]
        places = places_among(written, names)
        for index in np.flatnonzero(np.array(places) < 0):
            places[index] = len(names)
            names.append(written[index])
        placed.append(np.array([*places, -1])[np.nan_to_num(own, nan=-1).astype(int)])
    joined, sites = np.concatenate(placed), owners[-1] + 1
    cells = (owners * len(names) + joined)[joined >= 0]
    return Categories(names, np.bincount(cells, minlength=sites * len(names)).reshape(sites, -1))


def of_censuses(censuses: list[Tree], inputs: list[str], labels: list[str]) -> SiteStatistics:
    """Each census counts as one site."""
    rows = np.array([census["rows"] for census in censuses])
    found = SiteStatistics([census["source"] for census in censuses], rows, labels, withholds=True)
    for part, names in (("inputs", inputs), ("labels", labels)):
        surveys = [census[part] for census in censuses]
        if not all("moments" in survey for survey in surveys):  # labels of a multilabel task
            continue
        sparse = part == "inputs" and any(census["sparse"] for census in censuses)
        places = [find_names(names, survey["names"]) for survey in surveys]
        for name, *at in zip(names, *places, strict=True):
            pairs = list(zip(surveys, at, strict=True))
            texts = [survey["text"].get(i) for survey, i in pairs]
            if any(texts):
                found.columns[name] = _told_categories(texts)
            elif not sparse and -1 not in at:
                count, mean, squares = np.stack([s["moments"][:, i] for s, i in pairs], axis=1)
                dates = any(s.get("notations", {}).get(i) in DATES for s, i in pairs)
                deviation = np.sqrt(squares / np.maximum(count, 1))
                found.columns[name] = Numbers(count, mean, deviation, are_dates=dates)
    return found


def joint_spellings(texts: list[Tree]) -> dict[str, str]:
    """For each category that these sites tell of, the spelling that stands for it."""
    written = Counter[str]()
    for text in texts:
        written.update(text["counts"])
    twins = (any(text.get(key) for text in texts) for key in ("twins", "number_twins"))
    return usual_spellings(written, *twins)


def _told_categories(texts: list[Tree]) -> Categories:
    usual = joint_spellings([*filter(None, texts)])
    place = {name: index for index, name in enumerate(sorted({*usual.values()}))}
    counts = np.zeros((len(texts), len(place)), np.int64)
    for site, text in enumerate(texts):
        for name, count in (text["counts"] if text else {}).items():
            counts[site, place[usual[name]]] += count
    return Categories(list(place), counts)
