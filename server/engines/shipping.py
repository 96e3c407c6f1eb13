"""Carries the data that an experiment names to workers that share no folder with the driver."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Message

from fedlab.base.codec import leaves
from fedlab.core import Experiment, Tree
from fedlab.protocol import wire
from fedlab.protocol.config import to_raw

MAX_PARCEL_BYTES = 1 << 30
"""Past this, data must be at the same path on every machine of the cluster."""


def needed_files(experiment: Experiment) -> list[Path]:
    """The files and folders that the settings name."""
    named = set()
    for value in leaves(to_raw(experiment)):
        if isinstance(value, str) and value.startswith("/") and (path := Path(value)).exists():
            named.add(path)
    return sorted(named)


@dataclass
class Parcel:
    roots: list[str]
    contents: dict[str, bytes]

    @classmethod
    def of(cls, named: list[Path]) -> "Parcel":
        contents: dict[str, bytes] = {}
        roots, room = [], MAX_PARCEL_BYTES
        for root in named:
            files = list(_files_of(root))
            if (size := sum(file.stat().st_size for file in files)) <= room:
                room -= size
                roots.append(str(root))
                contents |= {str(file): file.read_bytes() for file in files}
        return cls(roots, contents)

    def unpack(self) -> Callable[[Message], Message]:
        """Write the files on this machine, and return what points a message's settings at them."""
        folder = tempfile.TemporaryDirectory(prefix="fedlab-")  # it goes with the worker
        for name, content in self.contents.items():
            (copy := Path(folder.name + name)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        roots = set(self.roots)

        def moved(value: Tree) -> Tree:
            if isinstance(value, dict):
                return {key: moved(item) for key, item in value.items()}
            if isinstance(value, list):
                return [moved(item) for item in value]
            shipped = isinstance(value, str) and value in roots
            return folder.name + value if shipped else value

        def relocate(message: Message) -> Message:
            request, about = wire.read(message), message.metadata
            request["run"]["config"] = json.dumps(moved(json.loads(request["run"]["config"])))
            again = wire.request(request, about.message_type, about.dst_node_id, about.run_id)
            message.content.update(again.content)  # any other records stay
            return message

        return relocate


def _files_of(root: Path) -> Iterator[Path]:
    if root.is_dir():
        yield from (path for path in root.rglob("*") if path.is_file())
        return
    yield root
    yield from root.parent.glob("*.[xX][mM][lL]")  # an ARFF file's list of labels
