"""Snapshots bring folders back exactly, and only their own."""

import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plangate.spec.errors import InputError, StorageError
from plangate.workspace import Change, Snapshots, list_snapshots, read_rows


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def snapshots(folder):
    return Snapshots(folder / ".plangate", [folder], [folder / "logs"])


def store_of(snapshots):
    return snapshots.home / "snapshots/store.sqlite"


def tree(top):
    paths = [Path(parent, name) for parent, folders, files in os.walk(top) for name in folders + files]
    return {p: (p.lstat().st_mode, p.readlink() if p.is_symlink() else p.is_file() and p.read_bytes()) for p in paths}


def change(top, action, name, value):
    path = top / name
    if any(parent.is_symlink() for parent in path.parents):
        return None
    with suppress(OSError):
        if action == "chmod":
            return path.is_symlink() or path.chmod([0o700, 0o755, 0o555][value])
        if action != "overwrite" or path.is_symlink():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        if action in ("write", "overwrite"):
            path.write_bytes([b"", b"x" * 512, b"y" * 512][value])
        elif action == "folder":
            path.mkdir()
        elif action == "link":
            path.symlink_to(["a", "nowhere", top.parent / "outside"][value])
    return None


CHANGES = st.tuples(
    st.sampled_from(["write", "overwrite", "folder", "link", "chmod", "delete"]),
    st.sampled_from(["a", "a/a", "a/a/a", "a b", "a-wal", "a/b", "b", "b/a"]),
    st.integers(0, 2),
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.lists(CHANGES, min_size=1, max_size=6), min_size=2, max_size=4))
def test_every_earlier_state_comes_back(rounds):
    with tempfile.TemporaryDirectory() as name:
        top, outside = Path(name).resolve() / "work", Path(name, "outside")
        top.mkdir()
        outside.mkdir()
        snapshots, states = Snapshots(Path(name, "home"), [top]), {}
        for changes in rounds:
            states[snapshots.take("")] = tree(top)
            for each in changes:
                change(top, *each)
        for id, wanted in states.items():
            now = tree(top)
            assert {each.path for each in snapshots.changes(id)} == {
                p for p in now | wanted if now.get(p) != wanted.get(p)
            }
            undo = snapshots.restore(id)
            assert (tree(top), tree(outside)) == (wanted, {})
        snapshots.restore(undo)
        assert tree(top) == now


def test_changes_and_listing(snapshots, folder):
    assert list_snapshots(snapshots.home) == [] and not snapshots.home.exists()
    odd = folder / os.fsdecode(b"caf\xe9")
    for path in (folder / "a", odd):
        path.write_text("1")
    os.mkfifo(folder / "pipe")
    time.sleep(0.1)
    id = snapshots.take("first")
    before = (folder / "a").stat()
    (folder / "a").write_text("2")
    os.utime(folder / "a", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    odd.rename(folder / "b")
    (folder / "logs").mkdir()
    assert snapshots.changes(id) == [
        Change("revert", folder / "a"),
        Change("delete", folder / "b"),
        Change("create", odd),
    ]
    undo = snapshots.restore(id)
    assert odd.read_text() == (folder / "a").read_text() == "1" and (folder / "logs").exists()
    newest, oldest = list_snapshots(snapshots.home)
    assert (newest.id, oldest.label, oldest.folders, oldest.exclude) == (undo, "first", (folder,), (folder / "logs",))


def test_what_was_left_out_is_never_deleted(folder, tmp_path):
    home = tmp_path / "home"
    id = Snapshots(home, [folder], [folder / "runs/1/logs"]).take("")
    (folder / "runs/1/logs").mkdir(parents=True)
    for name in ("runs/1/logs/log", "runs/1/output"):
        (folder / name).touch()
    Snapshots(home, [folder]).restore(id)
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["log"]


def test_one_customer_never_reaches_anothers(tmp_path):
    ours, theirs = (Snapshots(tmp_path / "home", [tmp_path / name]) for name in ("ours", "theirs"))
    id = theirs.take("")
    for call in (ours.changes, ours.restore):
        with pytest.raises(InputError, match="no snapshot"):
            call(id)
    assert len(list_snapshots(tmp_path / "home")) == 1


def test_a_snapshot_costs_what_changed(snapshots, folder):
    data = os.urandom(1_000_000)
    for n in range(1000):
        (folder / str(n)).write_bytes(data if n < 5 else b"small")
    time.sleep(0.1)  # a file that was written just now gets its stamp in a later snapshot
    snapshots.take("")
    first = store_of(snapshots).stat().st_size
    for n in range(10):
        (folder / "999").write_text(str(n))
        snapshots.take("")
    assert first < 1_600_000 and store_of(snapshots).stat().st_size - first < 50_000


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_live_database_is_copied_in_one_state(snapshots, folder, journal):
    file, stop = folder / "db.sqlite", threading.Event()
    with closing(sqlite3.connect(file, isolation_level=None, check_same_thread=False, timeout=30)) as live:
        live.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE a (n); CREATE TABLE b (n)")

        def write():
            while not stop.wait(0.002):
                live.executescript(
                    "BEGIN IMMEDIATE; INSERT INTO a VALUES (zeroblob(5000)); INSERT INTO b VALUES (1); END"
                )

        with ThreadPoolExecutor() as pool:
            writer = pool.submit(write)
            try:
                ids = [time.sleep(0.02) or snapshots.take("") for _ in range(6)]
            finally:
                stop.set()
            writer.result()
        sizes = set()
        for id in ids:
            snapshots.restore(id)
            a, b = live.execute("SELECT (SELECT count(*) FROM a), count(*) FROM b").fetchone()
            assert (a, live.execute("PRAGMA integrity_check").fetchall(), snapshots.changes(id)) == (b, [("ok",)], [])
            sizes.add(a)
        assert len(sizes) > 1
    file.unlink()
    snapshots.restore(ids[-1])
    assert read_rows(file, "SELECT count(*) AS n FROM a") == [{"n": a}]


def test_a_commit_that_is_only_in_the_wal_is_seen(snapshots, folder):
    with closing(sqlite3.connect(folder / "db", isolation_level=None)) as live:
        live.executescript("PRAGMA journal_mode = wal; CREATE TABLE t (n)")
        time.sleep(0.1)
        id = snapshots.take("")
        live.execute("INSERT INTO t VALUES (1)")
        assert snapshots.changes(id) == [Change("revert", folder / "db")]


def test_a_snapshot_keeps_this_processs_database_locks(snapshots, folder):
    with closing(sqlite3.connect(folder / "db", isolation_level=None)) as live:
        live.executescript("CREATE TABLE t (n); BEGIN IMMEDIATE; INSERT INTO t VALUES (1)")
        snapshots.take("")
        code = "import sqlite3; sqlite3.connect('db', timeout=0).execute('BEGIN IMMEDIATE')"
        assert b"locked" in subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True).stderr


def test_a_damaged_database_is_kept_as_it_is(snapshots, folder):
    with closing(sqlite3.connect(folder / "db")) as database:
        database.execute("CREATE TABLE t AS SELECT zeroblob(50000)")
    os.truncate(folder / "db", 8192)
    before, id = tree(folder), snapshots.take("")
    (folder / "db").unlink()
    snapshots.restore(id)
    assert tree(folder)[folder / "db"] == before[folder / "db"]


def test_many_takers_at_once(snapshots, folder):
    code = (
        "from pathlib import Path; from plangate.workspace import Snapshots; print(flush=True)\n"
        "for _ in range(10): Snapshots(Path('.plangate'), [Path()]).take('process')"
    )

    def write_and_take(n):
        (folder / str(n)).write_text(str(n))
        return snapshots.take("thread")

    with subprocess.Popen([sys.executable, "-c", code], cwd=folder, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(8) as pool:
            ids = list(pool.map(write_and_take, range(16)))
    assert len(list_snapshots(snapshots.home)) == 26
    for n, id in enumerate(ids):
        snapshots.restore(id)
        assert (folder / str(n)).read_text() == str(n)


def test_a_snapshot_that_does_not_fit_fails_clearly_and_harms_no_other(snapshots, folder):
    id = snapshots.take("")
    (folder / "big").write_bytes(os.urandom(3_000_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        for call in (snapshots.take, snapshots.restore):
            with pytest.raises(StorageError, match="Could not take a snapshot"):
                call(id)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshots.changes(id) == [Change("delete", folder / "big")]
    assert len(list_snapshots(snapshots.home)) == 1
    os.truncate(folder / "big", 10**11)
    with pytest.raises(StorageError, match="big is over"):
        snapshots.take("")


def test_a_damaged_or_newer_store_is_refused(snapshots, folder):
    (folder / "f").write_text("old")
    id = snapshots.take("")
    (folder / "f").write_text("new")
    for sql, message in {"UPDATE chunks SET data = x'00'": "damaged", "PRAGMA user_version = 2": "format 2"}.items():
        with closing(sqlite3.connect(store_of(snapshots), isolation_level=None)) as store:
            store.execute(sql)
        with pytest.raises(StorageError, match=message):
            snapshots.restore(id)
    assert (folder / "f").read_text() == "new"
