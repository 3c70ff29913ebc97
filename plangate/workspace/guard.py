"""The folder guard: which real paths are open, and for what."""

import os
from collections.abc import Sequence
from pathlib import Path

from plangate.workspace.disk import real


class Guard:
    """A workspace's rights as real paths, at one moment. File tools and the sandbox both go by it."""

    def __init__(self, folder: Path, writable: Sequence[Path], readable: Sequence[Path], hidden: Sequence[Path]):
        declared = {_spelt(path): real(path) for path in (folder, *writable, *readable)}

        def in_place(path: Path) -> bool:
            """False if a link stands where a command could have put it, so that following it would move the grant."""
            outers = [declared[parent] for parent in _spelt(path).parents if parent in declared]
            return (path.is_dir() or not path.is_symlink()) and all(map(real(path).is_relative_to, outers))

        self.folder = real(folder)
        self.writable = [real(path) for path in (folder, *writable) if in_place(path)]
        self.readable = [real(path) for path in readable if in_place(path)]
        self.hidden = [real(path) for path in hidden]
        # A workspace that is kept inside a hidden folder still has its own files.
        self._around = {real(path) for path in hidden if _spelt(path) in _spelt(folder).parents}

    def hides(self, path: Path) -> bool:
        folded = Path(str(path).casefold())  # `.ENV` is `.env` on many disks
        return any(
            folded.is_relative_to(str(hidden).casefold())
            and not (hidden in self._around and path.is_relative_to(self.folder))
            for hidden in self.hidden
        )

    def allows(self, path: Path, *, write: bool = False) -> bool:
        roots = self.writable if write else self.writable + self.readable
        return any(path.is_relative_to(root) for root in roots) and not self.hides(path)


def _spelt(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links)
