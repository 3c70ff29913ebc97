"""The one object that tools and workflow steps hold."""

import asyncio
import errno
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import TypeVar

from plangate.spec.errors import ToolError
from plangate.workspace import commands, files
from plangate.workspace import sql as store
from plangate.workspace.disk import real
from plangate.workspace.guard import Guard

T = TypeVar("T")
MAX_PATH = 4096
ADVICE = {
    errno.ENOENT: "Use list_files to see what there is.",
    errno.ENOSPC: "Nothing was changed. Report that the disk is full.",
    errno.EDQUOT: "Nothing was changed. Report that the disk is full.",
}


@dataclass(frozen=True)
class Workspace:
    """The folders that one agent or script may use. Its async methods return text for a model, or raise ToolError."""

    folder: Path
    """Relative paths start here, and commands run here. Always writable, and made when first needed."""
    writable: tuple[Path, ...] = ()
    readable: tuple[Path, ...] = ()
    aliases: Mapping[str, Path] = field(default_factory=dict)
    """First path segments that lead elsewhere. An alias grants nothing."""
    hints: Mapping[Path, str] = field(default_factory=dict)
    """What to add to a refusal under each path."""
    hidden: tuple[Path, ...] = ()
    """Closed even inside an open folder."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    confined: bool = True
    """Whether the operating system holds commands to these folders."""

    def resolve(self, path: str, *, write: bool = False) -> Path:
        """The real path that `path` names, if it is open for this use. Blocks."""
        if len(path) > MAX_PATH or "\0" in path or _printable(path) != path:
            raise ToolError(f"That is no path. Give at most {MAX_PATH} characters of plain text.")
        first, *rest = Path(path).parts or (".",)
        target = real(self.aliases[first].joinpath(*rest) if first in self.aliases else self.folder / path)
        guard = self._guard()
        # At a loop of links, realpath gives up and only tidies the rest of the path, which may hold another link.
        if real(target) == target and guard.allows(target, write=write):
            return target
        if guard.hides(target):
            raise ToolError(f"{path!r} is private, and closed to agents. Go on without it.")
        problem = "is read-only here" if guard.allows(target) else "is outside the folders that you may use"
        hints = "".join(f" {hint}" for under, hint in self.hints.items() if target.is_relative_to(real(under)))
        raise ToolError(f"{path!r} {problem}. Use a path inside {self.folder}, where relative paths start.{hints}")

    async def read_file(self, path: str, offset: int = 0, limit: int | None = None) -> str:
        """A page of a text file: `limit` lines, after skipping `offset`."""
        return await self._at(path, lambda file: files.read(file, offset, limit))

    async def write_file(self, path: str, content: str) -> str:
        await self._at(path, lambda file: files.write(file, content), write=True)
        return f"Wrote {len(content)} characters to {path}."

    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the one place where `old` stands."""
        await self._at(path, lambda file: files.edit(file, old, new), write=True)
        return f"Edited {path}."

    async def list_files(self, path: str = ".") -> str:
        return _printable(await self._at(path, lambda top: files.listing(self._guard(), top, path)))

    async def search_files(self, pattern: str, path: str = ".") -> str:
        """The lines that match a regular expression."""
        return _printable(await self._at(path, lambda top: files.search(self._guard(), pattern, top, path)))

    async def query(self, database: Path, sql: str, *, write: bool = False) -> str:
        """Run one statement, and show its first rows."""
        stop = Event()
        try:
            return await self._at(str(database), lambda file: store.query(file, sql, write, stop), write=write)
        finally:
            stop.set()  # cancelling the task does not reach the thread

    async def run(
        self, command: str | Sequence[str], *, timeout: float, cwd: Path | None = None, env: Mapping[str, str] = {}
    ) -> commands.Finished:
        """Run a program, or a string through the shell. Nothing that it started outlives the call."""
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
        job = await self._at(
            str(cwd or "."), lambda at: commands.prepare(self._guard(), argv, at, {**self.env, **env}, self.confined)
        )
        ended = await commands.run(job, timeout)
        # A model is told of `db/` and `shared/`, and a shell would look for them, or make them, in the wrong place.
        for name, path in self.aliases.items() if isinstance(command, str) else ():
            if path != self.folder / name and re.search(rf"(?<![\w./-])(\./)?{re.escape(name)}/", argv[-1]):
                note = f"[For a command, the file tools' {name}/ is {shlex.quote(f'{path}/')}.]"
                ended = replace(ended, output=f"{ended.output.rstrip()}\n{note}".lstrip("\n"))
        return ended

    def _guard(self) -> Guard:
        return Guard(self.folder, self.writable, self.readable, self.hidden)

    async def _at(self, path: str, work: Callable[[Path], T], *, write: bool = False) -> T:
        """Pass the guard, then work in a thread."""

        def guarded() -> T:
            try:
                target = self.resolve(path, write=write)
                if target == real(self.folder):
                    target.mkdir(parents=True, exist_ok=True)
                return work(target)
            except OSError as error:
                advice = ADVICE.get(error.errno or 0, "Use another path, or report this.")
                raise ToolError(f"{path!r}: {error.strerror}. {advice}") from error
            except UnicodeEncodeError:
                raise ToolError("The text holds half of a surrogate pair. Send it again as valid Unicode.") from None

        return await asyncio.to_thread(guarded)


def _printable(text: str) -> str:
    """File names need not be UTF-8, but what a model is sent must be."""
    return text.encode(errors="replace").decode()
