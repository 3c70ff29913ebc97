"""Holding the calling process to its folders for good. Only the launcher imports this, just before a command."""
# ruff: noqa: PTH110, PTH112, PTH114, PTH115, PTH120, PTH123

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_BIND, MS_REC, MS_PRIVATE = 1, 0x1000, 0x4000, 0x40000
CAPABILITY_VERSION, CAPS_OVER_FILES = 0x20080522, 0b1011  # CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER
SCOPE_SOCKETS_AND_SIGNALS = 0b11


def confine(writable: list[str], readable: list[str], hidden: list[str]) -> None:
    writable, readable = (
        [path for path in paths if os.path.exists(path) and not os.path.islink(path)] for paths in (writable, readable)
    )
    (_landlock if sys.platform == "linux" else _seatbelt)(writable, readable, hidden)


def _seatbelt(writable: list[str], readable: list[str], hidden: list[str]) -> None:
    from importlib import import_module

    nono = import_module("nono_py")
    rights = nono.CapabilitySet()
    for paths, mode in ((writable, nono.AccessMode.READ_WRITE), (readable, nono.AccessMode.READ)):
        for path, whole in _around(paths, hidden):
            if whole:
                (rights.allow_path if os.path.isdir(path) else rights.allow_file)(path, mode)
    nono.apply(rights)


def _landlock(writable: list[str], readable: list[str], hidden: list[str]) -> None:
    from landlock import FSAccess, Ruleset, landlock_abi_version, plumbing  # type: ignore[import-untyped]

    if (version := landlock_abi_version()) < 3:
        raise OSError("before Linux 6.2, Landlock lets a command empty any file")
    if _own_mounts():
        hidden = [path for path in hidden if not _cover(path, writable, readable)]
        # Python's multiprocessing needs /dev/shm, and the real one holds other programs' memory.
        if os.path.isdir("/dev/shm") and not any(_under(path, "/dev/shm") for path in writable + readable):
            _mount("tmpfs", "/dev/shm", 0)
            writable = [*writable, "/dev/shm"]
    read = FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.EXECUTE
    write = FSAccess.all() & ~(FSAccess.MAKE_BLOCK | FSAccess.MAKE_CHAR)
    rules = Ruleset()
    for paths, rights in ((writable, write), ([*readable, f"/proc/{os.getpid()}"], read)):
        for path, whole in _around(paths, hidden):
            fitting = rights if os.path.isdir(path) else rights & FSAccess.all_file()
            with suppress(FileNotFoundError):
                opened = os.open(path, os.O_PATH)
                if os.readlink(f"/proc/self/fd/{opened}") == path:  # not led elsewhere since the guard saw it
                    rules.allow(f"/proc/self/fd/{opened}", rules=fitting if whole else FSAccess.READ_DIR)
                os.close(opened)
    # Root's other capabilities, such as loading a module or looking under a mount, would undo all this.
    kept = CAPS_OVER_FILES if os.getuid() == 0 else 0
    header, capabilities = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, capabilities)
    _call("capset", header, (ctypes.c_uint32 * 6)(capabilities[0] & kept, capabilities[1] & kept))
    rules.apply()
    if version >= 6:  # the library has no name yet for the rule that keeps signals inside the sandbox
        scope = (ctypes.c_uint64 * 3)(FSAccess.REFER, 0, SCOPE_SOCKETS_AND_SIGNALS)
        layer = plumbing.get_create_ruleset()(plumbing.RulesetAttr.from_buffer(scope), ctypes.sizeof(scope), 0)
        # Each layer forbids moves between folders unless it says otherwise. The first has decided on those.
        plumbing.get_add_rule()(layer, 1, plumbing.PathBeneathAttr(FSAccess.REFER, os.open("/", os.O_PATH)), 0)
        plumbing.get_restrict_self()(layer, 0)


def _around(paths: list[str], hidden: list[str]) -> Iterator[tuple[str, bool]]:
    """Rules can only allow. So a folder that holds something hidden is not granted whole, but entry by entry."""
    for path in paths:
        if path not in hidden:
            whole = not any(_under(each, path) for each in hidden)
            yield path, whole
            if not whole:
                yield from _around([entry.path for entry in os.scandir(path) if not entry.is_symlink()], hidden)


def _own_mounts() -> bool:
    """Enter a mount namespace, if the system allows one. A child tries first, since a half-made one can't be left."""

    def enter() -> None:
        user, group = os.getuid(), os.getgid()
        _call("unshare", CLONE_NEWNS | (CLONE_NEWUSER if user else 0))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items() if user else ():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        _mount("none", "/", MS_REC | MS_PRIVATE)

    if not (trial := os.fork()):
        try:
            enter()
            _mount("tmpfs", "/dev", 0)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(trial, 0)[1]:
        return False
    enter()
    return True


def _cover(path: str, writable: list[str], readable: list[str]) -> bool:
    """Mount something empty over a hidden path, so that the folder around it can be granted whole."""
    if not os.path.exists(path) or any(_under(each, path) for each in writable + readable):
        return False
    source, flags = ("tmpfs", MS_RDONLY) if os.path.isdir(path) else (os.devnull, MS_BIND)
    _mount(source, path, flags)
    # A mount point can't be renamed. Otherwise a command could move a parent, and the next one find the path bare.
    while (path := os.path.dirname(path)) != "/" and any(_under(os.path.dirname(path), root) for root in writable):
        _mount(path, path, MS_BIND | MS_REC)
    return True


def _under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _mount(source: str, target: str, flags: int) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), b"tmpfs", ctypes.c_ulong(flags), None)


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
