"""`restore`."""

from dataclasses import asdict

from plangate.cli.asking import can_ask, read
from plangate.cli.common import load_settings
from plangate.cli.output import EXIT, line, note, say, say_json
from plangate.spec.errors import InputError
from plangate.workspace import Snapshots, list_snapshots


def listing(json: bool) -> int:
    found = list_snapshots(load_settings().home)
    if json:
        say_json([asdict(each) for each in found])
    for each in () if json else found:
        say(f"{each.id}  {each.time.astimezone():%Y-%m-%d %H:%M:%S}  {line(each.label)}  {each.folders[0]}")
    note("`plangate restore SNAPSHOT` shows what it would change." if found else "No snapshot has been taken.")
    return 0


def restore(id: str, yes: bool, json: bool) -> int:
    home, start = load_settings().home, id.partition("+")[0].strip().lower()  # after a + comes an app's own snapshot
    if len(found := [each for each in list_snapshots(home) if start and each.id.startswith(start)]) != 1:
        raise InputError(f"{len(found)} snapshots in {home} begin with {id!r}. `plangate restore` lists them.")
    snapshots, id, undo = Snapshots(home, found[0].folders, found[0].exclude), found[0].id, None
    changes, status = snapshots.changes(id), "completed"
    (note if json else say)("\n".join(map(str, changes)) or "The files are as they were in that snapshot.")
    if changes and (yes or (can_ask() and (read("Make these changes? [y/N] ") or "").lower() in ("y", "yes"))):
        undo = snapshots.restore(id)
        (note if json else say)(f"Restored. To undo that: plangate restore {undo}")
    elif changes:
        status = "declined" if can_ask() else "waiting"
        note(f"Nothing was changed. To make these changes: plangate restore {id} --yes")
    if json:
        say_json({"status": status, "changes": [asdict(each) for each in changes], "undo": undo})
    return EXIT.get(status, 1)
