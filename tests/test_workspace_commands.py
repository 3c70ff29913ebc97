"""Commands: what the operating system lets them reach, and that nothing of them is left behind."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from plangate.spec.errors import ToolError
from plangate.workspace import Finished, Workspace, read_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests read /proc")
FORKS = (
    "sleep 60 & echo $! > 1.tmp; setsid sh -c 'sleep 60 & echo $! > 2.tmp'; echo $TMPDIR > t; cat *.tmp > p; mv p pids"
)


def has_mounts():
    flags = "-m" if os.getuid() == 0 else "-rm"
    return subprocess.run(f"unshare {flags} true", shell=True, capture_output=True).returncode == 0


@pytest.fixture
def space(tmp_path):
    for name in ("step", "db", "notes"):
        (tmp_path / name).mkdir()
    (tmp_path / "secret").write_text("SECRET")
    (tmp_path / "notes/f").write_text("note")
    return Workspace(tmp_path / "step", readable=(tmp_path / "notes", tmp_path / "db"), env={"VAR_A": "1"})


async def python(space, code):
    return await space.run([sys.executable, "-c", code], timeout=30)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


def leftovers(space):
    paths = [f"/proc/{pid}" for pid in (space.folder / "pids").read_text().split()]
    assert len(paths) == 2
    return [path for path in [*paths, (space.folder / "t").read_text().strip()] if Path(path).exists()]


async def test_output_and_exit_code(space, tmp_path):
    done = await space.run("echo $VAR_A$B; cat f >&2; cat; exit 3", timeout=30, cwd=tmp_path / "notes", env={"B": "2"})
    assert (done, str(done)) == (Finished(3, "12\nnote", False), "Exit code 3.\n12\nnote")
    assert (await space.run(["echo", "$VAR_A; x"], timeout=30)).output == "$VAR_A; x\n"
    assert (await space.run(r"printf '\377'; yes | head -1", timeout=30)).output == "\ufffdy\n"
    assert (await space.run("kill -9 $$", timeout=30)).exit_code == 137
    for command in (["no-such-program"], [], "a\0b"):
        failed = await space.run(command, timeout=30)
        assert (failed.exit_code, failed.output[:15]) == (127, "could not start")
    with pytest.raises(ToolError, match="outside"):
        await space.run("true", timeout=30, cwd=tmp_path)


async def test_ordinary_work_is_possible(space):
    command = "mkdir a b; echo 1 > a/f; ln a/f b/f; echo 2 > ~/h; mktemp > /dev/null; "
    command += "python -c 'import ssl, yaml'; cat b/f ~/h"
    assert await space.run(["sh", "-ec", command], timeout=30) == Finished(0, "1\n2\n")


async def test_the_system_holds_a_command_to_its_folders(space, tmp_path):
    for command in (
        "cat ../secret",
        "ls ..",
        "ln -s ../secret link; cat link",
        "ln ../notes/f hard",
        "echo x > ../new",
        "echo x > ../notes/f",
        "rm ../notes/f",
        "python -c \"import os; os.truncate('../secret', 0)\"",
        f"cat {__file__}",
        f"ls {Path(sys.prefix).parent}",
    ):
        assert (await space.run(command, timeout=30)).exit_code not in (0, 127), command
    assert ((tmp_path / "secret").read_text(), (tmp_path / "notes/f").read_text()) == ("SECRET", "note")
    assert (await replace(space, confined=False).run("cat ../secret", timeout=30)).output == "SECRET"


async def test_no_key_reaches_a_command(space, monkeypatch):
    monkeypatch.setenv("ANY_NAME", "SECRET")
    for each in (space, replace(space, confined=False)):
        assert "SECRET" not in (await each.run("env", timeout=30)).output
    done = await space.run(f"cat /proc/{os.getpid()}/environ /proc/$PPID/environ", timeout=30)
    assert done.output.count("Permission denied") == 2


async def test_hidden_paths_stay_closed_inside_the_folder(space):
    hidden = (space.folder / ".env", space.folder / "deep/er/home")
    hidden[1].mkdir(parents=True)
    for file in (hidden[0], hidden[1] / "f", space.folder / "open"):
        file.write_text("SECRET" if file.name != "open" else "open")
    space = replace(space, hidden=hidden)
    for command in ("cat .env deep/er/home/f", "mv .env a; ln .env b; mv deep c; mv deep/er d", "grep -r SECRE ."):
        assert "SECRET" not in (await space.run(command, timeout=30)).output
    assert (await space.run("ls; cat open", timeout=30)).output.endswith("open\nopen")
    await space.run("echo x > .env; rm -rf .env deep", timeout=30)
    assert hidden[0].read_text() == (hidden[1] / "f").read_text() == "SECRET"
    if has_mounts():
        assert (await space.run("echo new > new; cat new", timeout=30)).output == "new\n"
        assert (await python(space, "import multiprocessing as m; m.Lock()")).exit_code == 0


async def test_a_command_cannot_write_the_next_runs_settings(space):
    await replace(space, hidden=(space.folder / ".env",)).run("echo PLANGATE_SANDBOX=false > .env", timeout=30)
    assert (space.folder / ".env").read_text() == ""


async def test_a_script_creates_its_store_and_a_later_one_only_reads_it(space, tmp_path):
    store = tmp_path / "new/db.sqlite"
    connect = f"import sqlite3; db = sqlite3.connect('{store}', isolation_level=None); "
    create = "db.executescript('PRAGMA journal_mode = wal; CREATE TABLE t (a); INSERT INTO t VALUES (7)'); db.close()"
    assert await python(replace(space, writable=(store.parent,)), connect + create) == Finished(0, "")
    for readable in (store.parent, store):
        reader = replace(space, readable=(readable,))
        assert (await python(reader, connect + "print(*db.execute('SELECT a FROM t'))")).output == "(7,)\n"
        assert "readonly" in (await python(reader, connect + "db.execute('DELETE FROM t')")).output
    assert (list(store.parent.iterdir()), read_rows(store, "SELECT a FROM t")) == ([store], [{"a": 7}])


async def test_a_link_named_as_a_stores_wal_opens_nothing(space, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db/db.sqlite")) as store:
        store.execute("CREATE TABLE t (a)")
    (tmp_path / "db/db.sqlite-shm").symlink_to(tmp_path / "secret")
    assert "denied" in (await space.run("cat ../secret", timeout=30)).output


@pytest.mark.parametrize("confined", [True, False])
async def test_what_a_command_started_ends_when_it_exits(space, confined):
    assert (await replace(space, confined=confined).run(FORKS, timeout=30)).exit_code == 0
    assert not leftovers(space)


async def test_everything_ends_at_the_time_limit(space):
    done = await space.run(f"trap '' TERM; {FORKS}; echo so far; sleep 60", timeout=2)
    assert (done, leftovers(space)) == (Finished(None, "so far\n", True), [])


async def test_everything_ends_on_cancellation(space):
    task = asyncio.create_task(space.run(f"{FORKS}; sleep 60", timeout=60))
    await until((space.folder / "pids").exists)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not leftovers(space)


async def test_everything_ends_when_plangate_is_killed(space):
    code = (
        "import asyncio, pathlib, sys; from plangate.workspace import Workspace\n"
        "asyncio.run(Workspace(pathlib.Path()).run(sys.argv[1], timeout=60))"
    )
    arguments = [sys.executable, "-c", code, f"{FORKS}; touch ~/f; sleep 60"]
    with subprocess.Popen(arguments, cwd=space.folder, start_new_session=True) as plangate:
        await until((space.folder / "pids").exists)
        assert len(leftovers(space)) == 3
        os.killpg(plangate.pid, signal.SIGKILL)
    await until(lambda: not leftovers(space))


async def test_long_output_keeps_both_ends_and_a_flood_is_ended(space):
    long = await space.run("seq 500000", timeout=30)
    assert (long.exit_code, long.output[:4], long.output[-7:]) == (0, "1\n2\n", "500000\n")
    flood = await space.run(f"{FORKS}; yes", timeout=60)
    assert (flood.exit_code, flood.timed_out, leftovers(space)) == (None, False, [])
    assert "print less" in str(flood) and len(str(flood)) < 21_000


async def test_commands_are_refused_where_there_is_no_sandbox(space):
    """The kernel stacks at most 16 Landlock rule sets, so a process that has 16 can get no sandbox."""
    code = """
import asyncio, pathlib, landlock
from plangate.workspace import Workspace
for _ in range(16):
    landlock.Ruleset(landlock.FSAccess.MAKE_BLOCK).apply()
asyncio.run(Workspace(pathlib.Path(), confined=False).run("touch opted-out", timeout=30))
asyncio.run(Workspace(pathlib.Path()).run("touch ran", timeout=30))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=space.folder, capture_output=True, text=True)
    assert "ToolError" in done.stderr and "PLANGATE_SANDBOX=false" in done.stderr
    assert [path.name for path in space.folder.iterdir()] == ["opted-out"]
