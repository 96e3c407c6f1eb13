"""Mulan's XML file, which lists the columns of an ARFF file that are labels."""

import re
from pathlib import Path
from xml.etree import ElementTree

from fedlab.base.errors import InputError
from fedlab.base.text import read_text

MAX_BYTES = 16 << 20


def find_label_file(data: Path) -> Path | None:
    """NAME.xml beside NAME.arff, NAME-train.arff and the like, in any letter case."""
    stem = Path(data.name.lower().removesuffix(".gz")).stem
    beside = {path.name.lower(): path for path in data.parent.glob("*.[xX][mM][lL]")}
    base = re.sub(r"[-_.](train|test|tra|tst)\w*$", "", stem)
    return beside.get(f"{stem}.xml") or beside.get(f"{base}.xml")


def read_label_names(path: Path) -> list[str]:
    text = read_text(path, MAX_BYTES).strip()
    if "<!ENTITY" in text:
        raise InputError(f"{path} declares XML entities, which a label file has no use for.")
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}.") from None
    labels = [node for node in root.iter() if node.tag.rpartition("}")[2].lower() == "label"]
    if not labels or any("name" not in node.attrib for node in labels):
        raise InputError(f'{path} must list labels as <label name="..."/>.')
    return list(dict.fromkeys(node.attrib["name"] for node in labels))
