"""File operations that stay right while other threads and processes work in the same folders."""

import os
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SIDECARS = ("-wal", "-shm", "-journal")
UNFINISHED = ".plangate-unfinished-"


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def replace_file(path: Path, data: bytes) -> None:
    """Write a file whole or not at all, making its folder and keeping its mode and owner. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_in(None, path, [data])


def replace_in(folder: int | None, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
    """The atomic write itself. `path` starts at the open `folder`, if there is one."""
    draft = path.with_name(UNFINISHED + os.urandom(8).hex())
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o666, dir_fd=folder)) as file:
            with suppress(FileNotFoundError, PermissionError):
                old = os.stat(path, dir_fd=folder, follow_symlinks=False)
                if stat.S_ISREG(old.st_mode) and os.name == "posix":
                    os.fchmod(file.fileno(), old.st_mode & 0o777)
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


@contextmanager
def open_folder(path: Path, *, make: bool = False) -> Iterator[int]:
    """Open a real path part by part, so that a link put in its way since it was checked is not followed."""
    passing = getattr(os, "O_PATH", os.O_RDONLY)
    folder = os.open("/", os.O_RDONLY)
    try:
        for depth, name in enumerate(path.parts[1:], 2):
            if make:
                with suppress(FileExistsError, PermissionError):
                    os.mkdir(name, dir_fd=folder)
            access = os.O_RDONLY if depth == len(path.parts) else passing
            parent, folder = folder, os.open(name, access | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def open_file(path: Path) -> BinaryIO:
    """Open a real path to read, following no link and never waiting on a pipe."""
    with open_folder(path.parent) as folder:
        return os.fdopen(os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb")


def text_of(path: Path) -> str | None:
    """The text at a real path, or None if no plain file is there or it is binary."""
    if not path.is_file() or is_database(path):
        return None
    with open_file(path) as file:
        raw = file.read()
    return None if b"\0" in raw else raw.decode("utf-8-sig", "replace")


def connect(path: Path, options: str, timeout: float = 30) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True, timeout=timeout, isolation_level=None)


def is_database(path: Path) -> bool:
    """Ask SQLite, not the header: closing a file that we opened would drop this process's locks on the database."""
    try:
        info = path.lstat()
        if not stat.S_ISREG(info.st_mode) or not info.st_size or info.st_size % 512:
            return False
        with closing(connect(path, "mode=ro&immutable=1")) as database:
            database.execute("PRAGMA schema_version")
    except OSError:
        return False
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT  # how one looks, unlocked, in the middle of a write
    return True


def is_sidecar(path: str) -> bool:
    """Whether this is one of the files that SQLite keeps beside a database in use."""
    return path.endswith(SIDECARS) and is_database(Path(path.rpartition("-")[0]))
