"""What the server keeps on disk about its runs, so that one can outlive its processes.

That is what the operator submitted, and how it ended. Nothing in it comes from a site.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from .kits import ServerKit, write_private

KEPT_RUNS = 20
_RESUMABLE = "fedlab/fedlab-flower"  # another app would start over, unasked


@dataclass(frozen=True)
class Entry:
    id: int
    """Flower's id of the run."""
    app: str
    version: str
    config: dict[str, Any]
    submitted: str
    ending: str = ""
    """completed, failed or stopped, once it is over."""


class Journal:
    def __init__(self, kit: ServerKit) -> None:
        self._path = kit.state / "submitted"

    def begin(self, entry: Entry, bundle: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True, mode=0o700)
        for old in self.entries()[:-KEPT_RUNS]:
            if not self.can_resume(old.id):
                shutil.rmtree(self._path / str(old.id))
        self._write(entry.id, "run.json", asdict(entry))
        if entry.app == _RESUMABLE:
            write_private(self._file(entry.id, "bundle.fab"), bundle)

    def end(self, run: int, ending: str) -> None:
        for name in ("bundle.fab", "token"):
            self._file(run, name).unlink(missing_ok=True)
        with suppress(OSError):  # a full disk, which may be why the run has ended
            if entry := self._entry(run):
                self._write(run, "run.json", asdict(replace(entry, ending=ending)))

    def abandon_all(self) -> None:
        """When the server is started, the operator decides which runs go on."""
        for bundle in self._path.glob("*/bundle.fab"):
            bundle.unlink()

    def entries(self) -> list[Entry]:
        """Oldest first."""
        found = (self._entry(path.parent.name) for path in self._path.glob("*/run.json"))
        return sorted(filter(None, found), key=lambda entry: entry.submitted)

    def can_resume(self, run: int) -> bool:
        return self._file(run, "bundle.fab").exists()

    def bundle(self, run: int) -> bytes | None:
        return self._file(run, "bundle.fab").read_bytes() if self.can_resume(run) else None

    def folder(self, run: int) -> Path | None:
        """The run folder, if a ServerApp of this run has opened one."""
        found = self._read(run, "folder.json")
        return Path(found) if found else None

    def set_folder(self, run: int, folder: Path) -> None:
        self._write(run, "folder.json", str(folder.absolute()))

    def write_token(self, run: int, token: str) -> Path:
        """For its ServerApp: other users could read it on a command line."""
        write_private(path := self._file(run, "token"), token)
        return path

    def count_start(self, run: int) -> int:
        """How many ServerApps the run has lost since it last completed a round."""
        rounds = 0
        if folder := self.folder(run):
            with suppress(OSError, ValueError, LookupError):
                rounds = json.loads((folder / "summary.json").read_bytes())["rounds"]
        last = self._read(run, "starts.json")
        lost = 0 if last is None else 1 + last["lost"] * (rounds <= last["rounds"])
        self._write(run, "starts.json", {"lost": lost, "rounds": rounds})
        return lost

    def _entry(self, run: int | str) -> Entry | None:
        with suppress(TypeError):
            return Entry(**self._read(run, "run.json"))
        return None

    def _read(self, run: int | str, name: str) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(self._file(run, name).read_bytes())
        return None

    def _write(self, run: int, name: str, content: Any) -> None:
        write_private(self._file(run, name), json.dumps(content))

    def _file(self, run: int | str, name: str) -> Path:
        return self._path / str(run) / name
