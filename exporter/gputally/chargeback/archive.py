"""Closed days in a SQLite file, for when the store has forgotten them. A stored day is final."""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from gputally.chargeback.period import Period, Window
from gputally.chargeback.usage import Slice
from gputally.errors import FileError, InputError
from gputally.files import is_present

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"GPUT")
_LOCK_SECONDS = 60
_SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    # A part is one Slice, as zlib-compressed JSON.
    "CREATE TABLE days (day TEXT NOT NULL, part INTEGER NOT NULL, start_ms INTEGER NOT NULL,"
    " end_ms INTEGER NOT NULL, slice BLOB NOT NULL, PRIMARY KEY (day, part))",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


def pack(part: Slice) -> bytes:
    return zlib.compress(msgspec.json.encode(part))


class Archive:
    """An archive file. It is made when its first day is stored, and written only to add one."""

    def __init__(self, path: Path, period: Period, matchers: Sequence[str]) -> None:
        self.path = path
        self._period = period
        self._settings = {"--timezone": period.zone.key, "--selector": ",".join(matchers)}
        if not (is_present(path) or is_present(path.parent)):
            raise InputError(f"--archive: there is no directory {path.parent}", "make it first")

    def days(self) -> set[Window]:
        if not is_present(self.path):
            return set()
        with self._open() as database:
            if not self._is_set_up(database):
                return set()
            return set(database.execute("SELECT DISTINCT start_ms, end_ms FROM days"))

    def read(self, day: Window) -> Iterator[Slice]:
        name = self._name(day)
        with self._open() as database:
            query = "SELECT slice FROM days WHERE day = ? ORDER BY part"
            parts = database.execute(query, (name,)).fetchall()
        for (packed,) in parts:
            try:
                yield msgspec.json.decode(zlib.decompress(packed), type=Slice)
            except (zlib.error, ValueError, TypeError) as error:
                raise self._damaged(f"the day {name}") from error

    def store(self, days: Mapping[Window, Sequence[bytes]]) -> None:
        """Adds all the days or none. One that another run has stored meanwhile is left alone."""
        with self._open() as database:
            database.execute("BEGIN IMMEDIATE")
            if not self._is_set_up(database):
                for statement in _SCHEMA:
                    database.execute(statement)
                database.executemany("INSERT INTO settings VALUES (?, ?)", self._settings.items())
            stored = {name for (name,) in database.execute("SELECT DISTINCT day FROM days")}
            database.executemany(
                "INSERT INTO days VALUES (?, ?, ?, ?, ?)",
                (
                    (self._name(day), number, *day, part)
                    for day, parts in days.items()
                    if self._name(day) not in stored
                    for number, part in enumerate(parts)
                ),
            )
            database.execute("COMMIT")

    def _name(self, day: Window) -> str:
        return self._period.local(day[0]).date().isoformat()

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = sqlite3.connect(self.path, _LOCK_SECONDS, isolation_level=None)
            with contextlib.closing(connection):
                yield connection
        except sqlite3.Error as error:
            fix = "check --archive, the file's permissions and the disk"
            raise FileError(f"{self.path}: {error}", fix) from error
        except UnicodeDecodeError as error:  # SQLite's message quotes the damaged text
            raise self._damaged("its schema") from error

    def _damaged(self, part: str) -> FileError:
        message = f"{self.path}: {part} is damaged"
        return FileError(message, "restore the file from a backup", code="file-damaged")

    def _is_set_up(self, database: sqlite3.Connection) -> bool:
        """Whether it has its tables. One that does not suit this report is refused."""
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return False
        if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise InputError(f"{self.path}: is another program's database", "choose another path")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version != VERSION:
            raise InputError(
                f"{self.path}: has format {version}, and this release reads {VERSION}", "upgrade it"
            )
        for flag, value in database.execute("SELECT name, value FROM settings"):
            if self._settings.get(flag) != value:
                raise InputError(
                    f"{self.path}: was filled with {flag} {value!r}",
                    "give the same, or use another archive",
                )
        return True
