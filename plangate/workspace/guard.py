"""The folder guard: which real paths are open, and for what."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from plangate.workspace.disk import real


@dataclass(frozen=True)
class Guard:
    """A workspace's rights as real paths, at one moment. File tools and the sandbox both go by it."""

    folder: Path
    writable: list[Path]
    readable: list[Path]
    hidden: list[Path]

    @classmethod
    def of(cls, folder: Path, writable: Sequence[Path], readable: Sequence[Path], hidden: Sequence[Path]) -> "Guard":
        declared = [path.absolute() for path in (folder, *writable, *readable)]

        def granted(paths: Sequence[Path]) -> list[Path]:
            return [real(path) for path in paths if not _redirected(path.absolute(), declared)]

        return cls(real(folder), granted([folder, *writable]), granted(readable), [real(path) for path in hidden])

    def hides(self, path: Path) -> bool:
        # Folded, since `.ENV` is `.env` on many disks. A workspace kept inside a hidden folder still has its own files.
        folded = Path(str(path).casefold())
        return any(
            folded.is_relative_to(str(hidden).casefold())
            and not (hidden in self.folder.parents and path.is_relative_to(self.folder))
            for hidden in self.hidden
        )

    def allows(self, path: Path, *, write: bool = False) -> bool:
        roots = self.writable if write else self.writable + self.readable
        return any(path.is_relative_to(root) for root in roots) and not self.hides(path)


def _redirected(path: Path, declared: Sequence[Path]) -> bool:
    """Whether a link stands where a command could have put it, so that following it would move the grant."""
    if path.is_symlink() and not path.is_dir():
        return True
    return any(outer in path.parents and not real(path).is_relative_to(real(outer)) for outer in declared)
