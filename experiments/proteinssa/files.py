"""A table of proteins, and the PDB or mmCIF files that it names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fedlab.core import InputError, read_csv, read_text, suggest

from ..reading import library, texts

Chain = tuple[str, np.ndarray]
"""A letter and the position of the Cα atom, for each residue."""

_COLUMNS = ("file", "chain", "label", "annotations", "split")
_ENDING = re.compile(r"\.(pdb|ent|cif|mmcif)(\.gz)?$", re.IGNORECASE)
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val"), "validation")


@dataclass
class Entry:
    load: Callable[[], Chain]
    labels: list[str]
    annotations: list[str]
    split: str = ""


def read_entries(path: Path, note: Callable[[str], object] = str) -> list[Entry]:
    """From a table, or from a folder with one table. Structures lie in its folder, or below."""
    if path.is_dir():
        tables = [file for file in path.iterdir() if file.suffix.lower() in (".csv", ".tsv")]
        if len(tables) != 1:
            raise InputError(
                f"data.path: {path} holds {len(tables)} CSV files. Name the table itself. "
                "It needs the columns file and label, and for the teacher annotations."
            )
        path = tables[0]
    table = read_csv(path, text_columns=_COLUMNS, header=True, missing=["NA", "N/A", "#N/A"])
    table.positions(["file", "label"])
    for text in table.notes:
        note(text)
    files, entries, seen = _structures(path.parent), [], set()
    for name, chain, label, terms, split in zip(*(texts(table, c) for c in _COLUMNS), strict=True):
        if not name:
            raise InputError(f"{path} has a row without a file. Fill it in, or remove the row.")
        file = _located(name, files, path)
        if (file, chain) in seen:
            raise InputError(f"{path} lists {name} twice. Put its labels in one cell: a;b.")
        if table.has("split") and label and split.lower() not in _SPLITS:
            raise InputError(f"{path}: the split of {name} must be train, validation or test.")
        seen.add((file, chain))
        load = partial(read_chain, file, chain)
        entries.append(Entry(load, _terms(label), _terms(terms), _SPLITS.get(split.lower(), "")))
    return entries


def read_chain(path: Path, name: str = "") -> Chain:
    """Of the first model: the chain of this name, or else the first that is a protein."""
    gemmi = library("gemmi", "proteins")
    # Both formats are ASCII, and PDB's columns would shift at a character of several bytes.
    text = read_text(path).replace("\xa0", " ").encode("ascii", "replace").decode()
    try:
        if re.search(r"^\s*data_", text, re.MULTILINE | re.IGNORECASE):
            structure = gemmi.make_structure_from_block(gemmi.cif.read_string(text)[0])
        else:  # older files keep a line number where the element now stands
            structure = gemmi.read_pdb_string(text, max_line_length=72)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(f"{path} is no valid PDB or mmCIF file: {error}") from None
    structure.merge_chain_parts()
    chains: dict[str, Chain] = {}
    for chain in next(iter(structure), ()):
        letters, positions = "", []
        for residue in chain.first_conformer():
            kind, atom = gemmi.find_tabulated_residue(residue.name), residue.find_atom("CA", "*")
            known = kind is not None and kind.is_amino_acid()
            if atom and (known or (residue.find_atom("N", "*") and residue.find_atom("C", "*"))):
                letters += kind.one_letter_code.upper().replace(" ", "X") if known else "X"
                positions.append(atom.pos.tolist())
        if len(letters) >= 3:
            chains[chain.name] = letters, np.array(positions)
    if not chains:
        raise InputError(f"{path} has no protein chain with three or more Cα atoms.")
    if name and name not in chains:
        raise InputError(f"{path} has no protein chain '{name}'. {suggest(name, chains)}")
    found = chains[name or next(iter(chains))]
    if not np.isfinite(found[1]).all():
        raise InputError(f"{path} has a Cα atom without coordinates.")
    return found


def _structures(folder: Path) -> dict[str, list[Path]]:
    """The files by their name in lower case, with its ending and without."""
    found: dict[str, list[Path]] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if _ENDING.search(name := file.name.lower()):
            for key in {name, name.removesuffix(".gz"), _ENDING.sub("", name)}:
                found.setdefault(key, []).append(file)
    return found


def _located(name: str, files: dict[str, list[Path]], table: Path) -> Path:
    exact = table.parent / name.replace("\\", "/")
    if len(name) < 256 and exact.is_file():
        return exact
    if len(found := files.get(name.lower(), [])) == 1:
        return found[0]
    if found:
        raise InputError(f"{table}: '{name}' may be {found[0]} or {found[1]}. Write its path.")
    raise InputError(f"{table} names '{name}', but {table.parent} has no such PDB or mmCIF file.")


def _terms(cell: str) -> list[str]:
    return [term for part in re.split(r"[;,|]|\s+(?=GO:)", cell) if (term := part.strip())]
