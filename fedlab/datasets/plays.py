"""What each speaker says in the plain text of a play."""

import re
from collections import defaultdict
from pathlib import Path

from fedlab.core import InputError, read_text
from fedlab.data.formats import ending, stem, visible

MAX_PLAY_BYTES = 1 << 28

_NAME = r"(?!(?i:act|scene)\b)([^\W\d_][\w'’&, -]{0,39}?) ?"
_HEADINGS = (
    re.compile(rf"{_NAME}:()"),  # First Citizen:
    re.compile(r"(?!(?:ACT|SCENE)\b)([A-Z][A-Z'’&, -]{1,39})[.:](?:\s+(.*))?"),  # HAMLET. To be
)


def read_plays(path: Path) -> dict[str, str]:
    """Each speaker's lines, in order. In a folder each file is a play with speakers of its own."""
    files = [path]
    if path.is_dir():
        files = [file for file in visible(path) if file.is_file() and ending(file) == "txt"]
    spoken = {
        f"{stem(file)}/{name}": text
        for file in files
        for name, text in speeches(read_text(file, MAX_PLAY_BYTES)).items()
    }
    if not spoken:
        raise InputError(
            f"data.path: found no speech in {path}. A speech starts with a line such as 'Hamlet:' "
            "after an empty line, or with a name in capitals, as in 'HAMLET. To be'."
        )
    return spoken


def speeches(text: str) -> dict[str, str]:
    """A speech runs to an empty line or the next name. Of two layouts, the fuller one counts."""
    lines = [" ".join(line.split()) for line in text.split("\n")]
    found = [_by_speaker(lines, heading, heading is _HEADINGS[0]) for heading in _HEADINGS]
    return max(found, key=lambda spoken: sum(map(len, spoken.values())))


def _by_speaker(lines: list[str], heading: re.Pattern[str], after_gap: bool) -> dict[str, str]:
    spoken, speaker = defaultdict(list), None
    for line in lines:
        # Within a speech, a line of verse may end in a colon too.
        if not (speaker and after_gap) and (found := heading.fullmatch(line)):
            speaker, line = found[1].casefold(), found[2]
        elif not line:
            speaker = None
        if speaker and line:
            spoken[speaker].append(line + "\n")
    return {name: "".join(own) for name, own in spoken.items()}
