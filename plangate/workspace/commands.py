"""Running a command: what it is given, and how long and how much it may print. `launcher.py` is the other half."""

import asyncio
import marshal
import os
import site
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from plangate.spec.errors import ToolError
from plangate.workspace.disk import is_database, real
from plangate.workspace.files import MAX_SHOWN
from plangate.workspace.guard import Guard

MAX_OUTPUT_BYTES = 100_000_000
INHERITED = ("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME", "LD_LIBRARY_PATH", "SSL_CERT_FILE")
# Parts of a prefix, never the whole: projects live in /usr/src/app, and beside or around a virtual environment.
PREFIXES = ("/", "/usr", "/usr/local", "/opt/homebrew", "/home/linuxbrew/.linuxbrew")
PARTS = "bin sbin lib lib32 lib64 libexec include share ssl Cellar Frameworks Python pyvenv.cfg"
SYSTEM = {
    "/etc": "alternatives ld.so.cache localtime timezone passwd group nsswitch.conf hosts host.conf resolv.conf "
    "gai.conf services protocols os-release mime.types magic fonts ssl/certs ssl/cert.pem ssl/openssl.cnf "
    "pki/tls/certs pki/tls/openssl.cnf pki/ca-trust ca-certificates crypto-policies gitconfig perl",
    "/proc": "cpuinfo meminfo stat loadavg uptime version filesystems sys/vm",
    "/dev": "random urandom",
    "/": "sys/devices/system/cpu sys/fs/cgroup nix/store System/Library System/Volumes/Preboot/Cryptexes "
    "Library/Developer/CommandLineTools private/var/db/timezone private/var/db/dyld private/var/select",
}
REFUSAL = (
    "Commands can't be held to their folders on this system ({}), so none are run. Use the file tools, "
    "or tell the user, who can allow unconfined commands with PLANGATE_SANDBOX=false."
)


@dataclass(frozen=True)
class Finished:
    """How a command ended. `exit_code` is None if it was ended at a limit. `output` is stdout and stderr together."""

    exit_code: int | None
    output: str
    timed_out: bool = False

    def __str__(self) -> str:
        ending = f"Exit code {self.exit_code}."
        if self.timed_out:
            ending = "The command was ended at its time limit. Do less in one command."
        elif self.exit_code is None:
            ending = f"The command was ended after printing {MAX_OUTPUT_BYTES:,} bytes. Make it print less."
        return f"{ending}\n{self.output}".rstrip()


def prepare(guard: Guard, argv: list[str], cwd: Path, env: Mapping[str, str], confined: bool) -> dict[str, Any]:
    """The job for the launcher. Blocks."""
    library = find_spec("landlock" if sys.platform == "linux" else "nono_py")
    if os.name != "posix":
        raise ToolError("Commands run on Linux and macOS only (on Windows, under WSL). Use the file tools.")
    if confined and not library:
        raise ToolError(REFUSAL.format("the sandbox library is not installed"))
    writable, readable = ([p for p in paths if not guard.hides(p)] for paths in (guard.writable, guard.readable))
    inside = [path for path in guard.hidden if confined and any(map(path.is_relative_to, writable))]
    # The system can grant or close only what exists, and a `.env` that a command made would set up the next run.
    for path in (path for path in writable + inside if not path.exists()):
        if path != guard.folder and (path.suffix or path.name == ".env"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        else:
            path.mkdir(parents=True, exist_ok=True)
    stores = [file for path in readable for file in (path, *path.glob("*.sqlite*"), *path.glob("*.db"))]
    stores = [file for file in stores if guard.allows(file) and is_database(file)]
    readable += [Path(f"{file}{sidecar}") for file in stores for sidecar in ("-wal", "-shm")]
    readable += _system()
    search = [str(Path(sys.executable).parent), *os.get_exec_path()]
    if confined:  # a shell stops at the first program of that name, even one that it may not run
        search = [each for each in search if any(real(Path(each)).is_relative_to(root) for root in readable + writable)]
    private = str(real(Path(tempfile.gettempdir())) / f"plangate-{os.urandom(8).hex()}")
    own = {"PATH": os.pathsep.join(search), "HOME": private, "TMPDIR": private, "PYTHONUSERBASE": site.getuserbase()}
    own |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}  # what a script printed before its time ran out is kept
    return {
        "argv": [str(each) for each in argv],
        "cwd": str(cwd),
        "env": _inherited() | own | {str(name): str(value) for name, value in env.items()},
        "private": private,
        "libraries": [str(Path(str(library.origin)).parents[1]), *site.getsitepackages()] if library else [],
        "confined": confined,
        "writable": [*map(str, writable), private, "/dev/null", "/dev/zero"],
        "readable": [str(path) for path in readable],
        "hidden": [str(path) for path in guard.hidden if path.exists()],
        "stores": [file.as_uri() for file in stores if confined],
    }


def _inherited() -> dict[str, str]:
    return {name: os.environ[name] for name in INHERITED if name in os.environ}


def _system() -> list[Path]:
    """System programs, and this Python with its packages."""
    prefixes = {*PREFIXES, sys.prefix, sys.base_prefix}
    paths = [f"{prefix}/{part}" for prefix in prefixes for part in PARTS.split()]
    paths += [f"{folder}/{name}" for folder, names in SYSTEM.items() for name in names.split()]
    paths += [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    paths += [sys.executable, *map(str, Path("/etc").glob("python3*"))]
    return list({real(Path(path)) for path in paths if os.access(path, os.F_OK)})


class _Watcher(asyncio.SubprocessProtocol):
    """Keeps the start and the end of the output. The launcher's stderr carries only its own failure."""

    def __init__(self) -> None:
        self.head = self.tail = self.failure = b""
        self.size = 0
        self.over, self.exited, self.drained = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self.failure += data
            return
        self.size += len(data)
        room = MAX_SHOWN // 2 - len(self.head)
        self.head, self.tail = self.head + data[:room], (self.tail + data[room:])[-MAX_SHOWN // 2 :]
        if self.size > MAX_OUTPUT_BYTES:
            self.over.set()

    def process_exited(self) -> None:
        self.exited.set()
        self.over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def output(self) -> str:
        gap = self.size - len(self.head) - len(self.tail)
        note = f"\n[{gap:,} bytes left out. To see it all, send the output to a file.]\n" if gap else ""
        return (self.head + note.encode() + self.tail).decode(errors="replace")


async def run(job: dict[str, Any], timeout: float) -> Finished:
    launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py"))]
    try:
        process, watcher = await asyncio.get_running_loop().subprocess_exec(
            _Watcher, *launcher, env=_inherited(), start_new_session=True
        )
    except OSError as error:
        raise ToolError(f"No process could be started: {error.strerror}. Try again later, or report this.") from error
    lifeline = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
    try:
        lifeline.write(marshal.dumps(job))  # not in the arguments, where every user could read a step's secrets
        timed_out = not await _within(timeout, watcher.over)
    finally:
        try:
            lifeline.close()  # uvloop refuses write_eof once the launcher has exited
            # The launcher ends the command first and tidies up after, so a slow exit leaves nothing running.
            if await _within(10, watcher.exited):
                await _within(0.5, watcher.drained)
        finally:
            if watcher.exited.is_set():
                process.close()
    failure = watcher.failure.decode(errors="replace").strip()
    if "no sandbox: " in failure:
        raise ToolError(REFUSAL.format(failure.partition("no sandbox: ")[2]))
    if "Traceback" in failure:
        raise ToolError(f"The command could not be run: {failure.splitlines()[-1]}. Report this.")
    ended = timed_out or watcher.size > MAX_OUTPUT_BYTES
    return Finished(None if ended else process.get_returncode(), watcher.output(), timed_out)


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
