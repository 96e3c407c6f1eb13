"""Client state by (client, version): on disk, and in memory in front of the disk."""

import errno
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedlab.base.codec import pack, size_in_bytes, unpack
from fedlab.core import Tree
from fedlab.protocol.checkpoint import seal, unseal
from fedlab.protocol.engine import LostState

FILE_NAME = "clients.sqlite"
_PART_BYTES = 1 << 28  # SQLite refuses a value of over 1 GB
_PENDING_BYTES = 1 << 26


class DiskStore:
    """An SQLite file, which several processes may share. What is committed survives a crash."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._connection: sqlite3.Connection | None = None
        # Held back, so that the file is locked only while it is written and not during training.
        self._pending: dict[tuple[int, int], tuple[bytes, Collection[int]]] = {}
        self._pending_bytes = 0

    def get(self, client: int, version: int) -> Tree:
        self.commit()
        try:
            parts = self._database().execute(
                "SELECT content FROM states WHERE client = ? AND version = ? ORDER BY part",
                (client, version),
            )
            return unpack(unseal(b"".join(part for (part,) in parts)))
        except (ValueError, TypeError, OSError, sqlite3.DatabaseError) as error:
            raise LostState(f"the state of client {client} is missing or damaged") from error

    def put(self, client: int, version: int, state: Tree, keep: Collection[int]) -> None:
        content = seal(pack(state))
        self._pending[client, version] = content, keep
        self._pending_bytes += len(content)
        if self._pending_bytes > _PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        if not self._pending:
            return
        try:
            self._write_pending()
        except sqlite3.OperationalError as error:
            full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
            raise OSError(errno.ENOSPC if full else errno.EIO, str(error), str(self.path)) from None

    def _write_pending(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        with self._database() as database:
            for (client, version), (content, keep) in pending.items():
                others = [int(other) for other in keep if other != version]
                database.execute(
                    "DELETE FROM states WHERE client = ? "
                    f"AND version NOT IN ({','.join('?' * len(others))})",
                    (client, *others),
                )
                for start in range(0, len(content), _PART_BYTES):
                    row = client, version, start, content[start : start + _PART_BYTES]
                    database.execute("INSERT INTO states VALUES (?, ?, ?, ?)", row)

    def persist(self, accepted: Mapping[int, int]) -> None:
        self.commit()

    def keep_only(self, checkpoints: Sequence[Mapping[int, int]]) -> None:
        """Forget what none of these names. `put` would wait until the client next takes part."""
        if not any(checkpoints):
            return
        # On a full disk the versions stay for now, which harms no checkpoint.
        with suppress(sqlite3.OperationalError), self._database() as database:
            stored = database.execute("SELECT client, version FROM states WHERE client >= 0")
            stale = [
                (client, version)
                for client, version in stored
                if all(named.get(client) != version for named in checkpoints)
            ]
            database.executemany("DELETE FROM states WHERE client = ? AND version = ?", stale)

    def shrink(self) -> None:
        """Give the room of forgotten versions back. Until then, new versions reuse it."""
        if self.path.exists():
            with suppress(sqlite3.OperationalError):
                self._database().executescript("PRAGMA incremental_vacuum")

    def set_aside_if_damaged(self) -> None:
        """Move a file that SQLite cannot use out of the way, so that a replay can start."""
        if not self.path.exists():
            return
        with suppress(sqlite3.DatabaseError, UnicodeDecodeError):  # its message quotes the damage
            if self._database().execute("PRAGMA quick_check").fetchall() == [("ok",)]:
                return
        self.close()
        self.path.replace(self.path.with_suffix(".damaged"))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not self.path.exists()
            self._connection = sqlite3.connect(self.path, timeout=600, check_same_thread=False)
            self._connection.execute("PRAGMA page_size = 16384")
            if is_new:  # it writes to the file, and an existing one may be read-only
                self._connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self._connection.executescript(
                """
                PRAGMA secure_delete = OFF;
                CREATE TABLE IF NOT EXISTS states (
                    client INTEGER, version INTEGER, part INTEGER, content BLOB,
                    PRIMARY KEY (client, version, part)
                );
                """
            )
        return self._connection


@dataclass
class _Held:
    states: dict[int, Tree] = field(default_factory=dict)
    unsaved: set[int] = field(default_factory=set)
    keep: Collection[int] = ()
    each: int = 0
    size: int = 0


class BufferedStore:
    """Holds state in memory, and writes it at a checkpoint or when the budget is spent."""

    def __init__(self, disk: DiskStore, budget_bytes: int) -> None:
        self._disk, self._budget = disk, budget_bytes
        self._held: dict[int, _Held] = {}  # least recently changed first
        self._size = 0

    def get(self, client: int, version: int) -> Tree:
        held = self._held.get(client)
        if held is not None and version in held.states:
            return held.states[version]
        return self._disk.get(client, version)

    def put(self, client: int, version: int, state: Tree, keep: Collection[int]) -> None:
        held = self._held[client] = self._held.pop(client) if client in self._held else _Held()
        held.states[version], held.each = state, size_in_bytes(state)
        held.unsaved.add(version)
        held.keep = {version, *keep}
        # Versions that are already on disk were only kept for speed.
        self._retain(held, held.unsaved & held.keep)
        if self._size > self._budget:
            self._spill()

    def commit(self) -> None:
        pass

    def persist(self, accepted: Mapping[int, int]) -> None:
        saved = []
        for client, held in self._held.items():
            if (version := accepted.get(client, -1)) in held.unsaved:
                self._disk.put(client, version, held.states[version], held.keep)
                saved.append((held, version))
        self._disk.commit()
        for held, version in saved:
            held.unsaved.clear()
            self._retain(held, {version})

    def _retain(self, held: _Held, versions: set[int]) -> None:
        held.states = {version: held.states[version] for version in versions}
        held.unsaved &= versions
        size = held.each * len(versions)
        self._size += size - held.size
        held.size = size

    def _spill(self) -> None:
        leaving, size = [], self._size
        for client, held in self._held.items():
            if size <= 0.9 * self._budget:
                break
            for version in held.unsaved:
                self._disk.put(client, version, held.states[version], held.keep)
            leaving.append(client)
            size -= held.size
        self._disk.commit()
        for client in leaving:
            del self._held[client]
        self._size = size
