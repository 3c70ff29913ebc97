"""The folder guard, the file tools and SQL."""

import asyncio
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plangate.spec.errors import ToolError
from plangate.workspace import Workspace, read_rows, replace_file

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


def lay_out(root):
    for name in ("step/sub", "step/.plangate", "step-2", "db", "notes"):
        (root / name).mkdir(parents=True)
    for name in ("secret", "step-2/f", "step/.env", "step/.plangate/f"):
        (root / name).write_text("SECRET")
    (root / "notes/f").write_text("note")
    (root / "step/f").write_text("mine")
    return Workspace(
        root / "step",
        writable=(root / "db",),
        readable=(root / "notes",),
        aliases={"db": root / "db", "notes": root / "notes", "other": root / "step-2"},
        hints={root / "step-2": "Declare it with other_access."},
        hidden=(root / "step/.env", root / "step/.plangate"),
    )


@pytest.fixture
def space(tmp_path):
    return lay_out(tmp_path)


@contextmanager
def files_limited_to(size):
    """Writes fail part of the way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


PARTS = ["..", "..", ".", "", "a", "a", "b", "f", "f", "sub", "step", "step-2", "db", "notes", "other", "secret"]
PATHS = st.builds(
    lambda start, parts: start + "/".join(parts),
    st.sampled_from(["./", "./", "ROOT/", "ROOT/step/", "db/", "notes/", "other/"]),
    st.lists(st.sampled_from([*PARTS, ".env", ".plangate"]), min_size=1, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.dictionaries(st.sampled_from(["a", "b", "sub/a"]), PATHS), st.lists(PATHS, min_size=1, max_size=6))
def test_no_path_and_no_link_gets_round_the_guard(links, paths):
    async def use(space, path):
        seen = ""
        for call, arguments in [
            (space.read_file, [path]),
            (space.search_files, [".", path]),
            (space.edit_file, [path, "E", "x"]),
            (space.write_file, [path, "written"]),
        ]:
            with suppress(ToolError):
                seen += await call(*arguments)
        return seen

    def closed(top):
        every = [Path(folder, name) for folder, folders, files in os.walk(top) for name in folders + files]
        is_open = lambda p: any(map(p.is_relative_to, [root / "step", root / "db"]))  # noqa: E731
        is_hidden = lambda p: any(map(p.is_relative_to, space.hidden))  # noqa: E731
        return {p: p.is_file() and p.read_text() for p in every if is_hidden(p) or not is_open(p)}

    with tempfile.TemporaryDirectory() as top:
        root = Path(top, "1/2/3/4/5/6").resolve()  # deep, so that `..` stays in the test's own folder
        space = lay_out(root)
        for name, target in links.items():
            (space.folder / name).symlink_to(target.replace("ROOT", str(root)))
        before = closed(Path(top).resolve())
        for path in (path.replace("ROOT", str(root)) for path in paths):
            if (space.folder / path).is_file() and (space.folder / path).samefile(space.folder / "f"):
                assert path.startswith(("db", "notes", "other")) or space.resolve(path) == space.folder / "f"
            assert "SECRET" not in asyncio.run(use(space, path))
        assert closed(Path(top).resolve()) == before


async def test_refusals_say_why_and_how_to_go_on(space, tmp_path):
    assert await space.read_file("notes/f") == await space.read_file(str(tmp_path / "notes/f")) == "note"
    for path, message in [
        ("notes/f", "read-only"),
        ("other/f", "outside.*other_access"),
        (".ENV", "private"),
        ("a\0b", "no path"),
        ("a\ud800", "no path"),
        ("a/" * 5000, "no path"),
        ("n" * 300, "too long"),
        ("sub", "is a folder"),
        ("f/below", "Not a directory"),
    ]:
        with pytest.raises(ToolError, match=message):
            await space.write_file(path, "x")
    assert await space.list_files() == "f (4 bytes)\nsub/"


async def test_a_loop_of_links_hides_no_second_link(space, tmp_path):
    (space.folder / "loop").symlink_to("loop")
    (space.folder / "out").symlink_to(tmp_path)
    with pytest.raises(ToolError):
        space.resolve("loop/../out/secret")


async def test_a_link_in_place_of_a_granted_path_moves_no_grant(space, tmp_path):
    (space.folder / "call").symlink_to(tmp_path)
    (space.folder / "out.json").symlink_to(tmp_path / "secret")
    for later in (
        Workspace(space.folder / "call", writable=(space.folder,)),
        Workspace(tmp_path / "db", readable=(space.folder / "out.json",)),
    ):
        with pytest.raises(ToolError, match="outside"):
            await later.read_file(str(tmp_path / "secret"))


async def test_folders_as_people_give_them(space, tmp_path, monkeypatch):
    monkeypatch.chdir(space.folder)
    assert await Workspace(Path(), readable=(Path("../notes"),)).read_file("../notes/f") == "note"
    (tmp_path / "linked").symlink_to(space.folder)
    assert await Workspace(tmp_path / "linked").read_file("f") == "mine"
    in_home = Workspace(Path(".plangate/spaces/1"), readable=(Path(),), hidden=(Path(".plangate"),))
    assert await in_home.list_files() == "[The folder is empty.]"
    with pytest.raises(ToolError, match="private"):
        await in_home.read_file("../../f")


async def test_paging_reaches_every_character(space):
    text = "".join(f"line {n}\n" for n in range(9000)) + "x" * 50_000 + "\nend"
    await space.write_file("new/big.txt", text)
    whole, offset = "", 0
    while offset is not None:
        page, _, more = (await space.read_file("new/big.txt", offset)).partition(
            "\n[There is more. Read on with offset="
        )
        assert len(page) <= 20_000
        whole, offset = whole + page, int(more[:-2]) if more else None
    assert whole == text
    assert (await space.read_file("new/big.txt", 5, 2)).startswith("line 5\nline 6\n\n[There is more")
    assert "ends before" in await space.read_file("f", 10**30, 10**30)


async def test_files_that_are_not_text_get_a_clear_answer(space):
    os.mkfifo(space.folder / "pipe")
    (space.folder / "image").write_bytes(b"\x89PNG\0")
    (space.folder / os.fsdecode(b"caf\xe9")).write_text("mine too")
    with (space.folder / "huge").open("w") as file:
        file.truncate(10**11)
    await space.query(space.folder / "d", "CREATE TABLE t (a)", write=True)
    for name, message in {"pipe": "pipe", "image": "binary", "huge": "is over", "d": "SQL", "no": "list_files"}.items():
        with pytest.raises(ToolError, match=message):
            await space.read_file(name)
    with pytest.raises(ToolError, match="device"):
        await Workspace(space.folder, readable=(Path("/dev/zero"),)).read_file("/dev/zero")
    found = await space.search_files("mine")
    assert found == "caf?:1: mine too\nf:1: mine\n[Not searched: 3 binary, huge or unreadable files.]"


async def test_search(space, monkeypatch):
    await space.write_file("db/log", "\ufeffone\r\n\r\nthree three\r\n" + "a" * 5000 + "!\n" + "hit\n" * 50_000)
    assert await space.search_files("^one$|^$|three", "db") == "db/log:1: one\ndb/log:2: \ndb/log:3: three three"
    assert (await space.search_files("hit", "db/log")).endswith("Narrow the pattern or the path.]")
    assert await space.search_files(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12} \d{4}-\d{2}-\d{2}") == "No matches."
    monkeypatch.setattr("plangate.workspace.files.SEARCH_SECONDS", 0.2)
    for pattern, message in {
        "(a|aa)+$": "took over",
        "((a{999}){999}){999}": "too large",
        "(" * 40 + "a" + ")+" * 40: "too large",
        "(": "no regular expression",
    }.items():
        with pytest.raises(ToolError, match=message):
            await space.search_files(pattern, "db")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb\nc\nd", b"a\nB\n\nd"),
        (b"\xef\xbb\xbfa\r\nb\r\nc\r\nd\r\n", b"\xef\xbb\xbfa\r\nB\r\n\r\nd\r\n"),
        (b"a\r\nb\nc\r\nd\n\n", b"a\r\nB\n\r\nd\n\n"),
    ],
)
async def test_an_edit_keeps_the_rest_of_the_file(space, before, after):
    file = space.folder / "f"
    file.write_bytes(before)
    file.chmod(0o750)
    assert (await space.read_file("f")).startswith("a\nb\nc\nd")
    await space.edit_file("f", "b\nc", "B\n")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (after, 0o750)


async def test_an_edit_that_is_unclear_changes_nothing(space):
    await space.write_file("f", "aaa b")
    for old, new, message in [
        ("aa", "", "more than once"),
        ("z", "", "not in"),
        ("", "", "empty"),
        ("b", "\ud800", "Uni"),
    ]:
        with pytest.raises(ToolError, match=message):
            await space.edit_file("f", old, new)
    (space.folder / "f").chmod(0o444)
    with pytest.raises(ToolError, match="read-only"):
        await space.edit_file("f", "b", "c")
    assert await space.read_file("f") == "aaa b"


async def test_edits_at_once_all_land_from_tasks_and_processes(space):
    await space.write_file("f", "".join(f"<{n}>" for n in range(200)))
    code = (
        "import asyncio, pathlib; from plangate.workspace import Workspace; print(flush=True)\n"
        "for n in range(100, 200): asyncio.run(Workspace(pathlib.Path()).edit_file('f', f'<{n}>', f'[{n}]'))"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=space.folder, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        await asyncio.gather(*(space.edit_file("f", f"<{n}>", f"[{n}]") for n in range(100)))
    assert await space.read_file("f") == "".join(f"[{n}]" for n in range(200))


async def test_a_write_that_does_not_fit_leaves_the_old_file(space):
    names = set(space.folder.iterdir())
    with files_limited_to(1_000_000):
        with pytest.raises(ToolError, match="too large"):
            await space.write_file("f", "x" * 2_000_000)
        with pytest.raises(OSError, match="too large"):
            replace_file(space.folder / "f", b"x" * 2_000_000)
    assert (await space.read_file("f"), set(space.folder.iterdir())) == ("mine", names)


@pytest.fixture
async def database(space, tmp_path):
    path = tmp_path / "db" / "odd ?#%.sqlite"
    await space.query(path, "CREATE TABLE t (a, b)", write=True)
    assert "changed: 2" in await space.query(path, "INSERT INTO t VALUES (1, 'é'), (NULL, x'00')", write=True)
    return path


async def test_queries(space, database):
    assert await space.query(database, "SELECT * FROM t;") == '["a", "b"]\n[1, "é"]\n[null, "<1 bytes>"]'
    assert read_rows(database, "SELECT * FROM t") == [{"a": 1, "b": "é"}, {"a": None, "b": b"\0"}]
    assert '"b"' in await space.query(database, "PRAGMA table_info(t)")
    assert "Only the first" in await space.query(database, FOREVER + "SELECT i FROM n")
    await space.query(database, FOREVER + "INSERT INTO t SELECT i, i FROM n LIMIT 9000 RETURNING *", write=True)
    await space.query(database, "VACUUM", write=True)
    await space.query(database, "CREATE VIRTUAL TABLE words USING fts5(text)", write=True)
    assert len(read_rows(database, "SELECT * FROM t")) == 9002
    for sql, message in {
        FOREVER + "SELECT i FROM n": "over 100,000 rows",
        "SELECT a, a FROM t": "same name",
        "-- nothing": "SELECT",
        "SELECT 1; SELECT 2": "one statement",
        "SELECT randomblob(900000000)": "too big",
        "SELECT '\ud800'": "valid",
    }.items():
        with pytest.raises(ToolError, match=message):
            read_rows(database, sql)


@pytest.mark.parametrize("write", [False, True])
async def test_sql_reaches_no_other_file(space, database, tmp_path, write):
    out = tmp_path / "out"
    for sql in (
        f"ATTACH '{out}' AS o",
        f"ATTACH '' || '{out}' AS o",
        f"VACUUM INTO '{out}'",
        f"VACUUM INTO '' || '{out}'",
    ):
        with pytest.raises(ToolError):
            await space.query(database, sql, write=write)
    for sql in (f"PRAGMA temp_store_directory = '{tmp_path}'", "SELECT load_extension('x')", "BEGIN"):
        with pytest.raises(ToolError):
            await space.query(database, sql, write=write)
    with pytest.raises(ToolError, match="outside"):
        await space.query(out, "CREATE TABLE t (a)", write=write)
    assert not out.exists()


async def test_a_read_changes_nothing(space, database):
    before = database.read_bytes()
    for sql in (
        "DELETE FROM t",
        "PRAGMA query_only = 0",
        "PRAGMA journal_mode = wal",
        "PRAGMA user_version = 3",
        "VACUUM",
    ):
        with pytest.raises(ToolError):
            await space.query(database, sql)
    with pytest.raises(ToolError, match="no database"):
        read_rows(database.with_name("none"), "SELECT 1")
    assert (database.read_bytes(), list(database.parent.iterdir())) == (before, [database])


async def test_a_slow_or_cancelled_statement_changes_nothing(space, database, monkeypatch):
    with closing(sqlite3.connect(database, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(space.query(database, "DELETE FROM t", write=True), 0.1)
        await asyncio.sleep(0.6)
    monkeypatch.setattr("plangate.workspace.sql.SQL_SECONDS", 0.2)
    with pytest.raises(ToolError, match="changed nothing"):
        await space.query(database, FOREVER + "INSERT INTO t SELECT i, i FROM n", write=True)
    assert len(read_rows(database, "SELECT * FROM t")) == 2
