"""Where one step or call works: its folders, and what is open to it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plangate.spec.errors import StepError, ToolError
from plangate.spec.plan import ROOT_FOLDERS, STORES, Conversation, Plan, Script, Step, Store
from plangate.spec.settings import Settings
from plangate.workspace import Snapshots, Workspace, read_rows
from plangate.workspace.disk import open_folder

HINT = 'The store is opened by "{store}_access": "read" or "read-write" for this step in planning/step_config.json.'
# A gate looks for these at the workflow's root and then in the step's folder, where an agent's file of that name goes.
ALSO_OWN = ("db", "memory", "output", "evaluation", "logs", "soul")
SESSION = "session.json"


@dataclass(frozen=True)
class Site:
    """The methods that look at files block."""

    plan: Plan
    settings: Settings
    run: Path
    started: int
    variables: Mapping[str, str]
    finished: Collection[str]  # ids of the steps before
    passed_over: Collection[str]  # ids of the steps that a jump left out
    step: Step  # with its variables filled in
    folder: Path
    parent: "Site | None" = None

    @property
    def top(self) -> "Site":
        return self.parent.top if self.parent else self

    @property
    def logs(self) -> Path:
        return self.run / "logs" / self.folder.relative_to(self.run / "execution")

    @property
    def labels(self) -> dict[str, Any]:
        """What events and logs say of the step."""
        index = next(number for number, step in enumerate(self.plan.steps) if step.id == self.top.step.id)
        path = f"{self.parent.labels['step_path']}/{self.step.id}" if self.parent else self.step.id
        where = {"run_folder": self.run.relative_to(self.plan.root / "runs").as_posix()}
        return {"step_id": self.step.id, "step_index": index, "step_path": path, "step_title": self.step.title} | where

    def call(self, step: Step, kind: str, name: str, id: str) -> "Site":
        return replace(self, step=step, folder=self.folder / kind / name / "calls" / id, parent=self)

    def name_of(self, path: Path) -> str:
        """A path as this step's file tools take it."""
        bases = (each for each in (self.run, self.run.resolve(), self.plan.root) if path.is_relative_to(each))
        return next((path.relative_to(base) for base in bases), path).as_posix()

    @contextmanager
    def opened(self, folder: Path) -> Iterator[int]:
        """A folder of the run, made if need be. The runtime is not confined, so it follows no link of a command's."""
        with ExitStack() as stack:
            try:
                held = stack.enter_context(open_folder(self.run.resolve() / folder.relative_to(self.run), make=True))
            except OSError as error:
                why = "a link or file stands in its way" if isinstance(error, NotADirectoryError) else error.strerror
                raise StepError(f"the folder {self.name_of(folder)} can't be made: {why}. Remove that.") from None
            yield held

    @property
    def session(self) -> Path | None:
        """Where agents are shown the conversation, unless the step makes a file of that name itself."""
        if self.parent:
            return self.folder.parent.parent / SESSION
        return None if SESSION in (rule.name for rule in self.step.final_gate.files) else self.folder / SESSION

    def rows(self, sql: str) -> list[dict[str, Any]]:
        """The rows of a query that the plan holds."""
        return read_rows(self.workspace(reads=[self.plan.root / "db"]).resolve("db/db.sqlite"), sql)

    def narrowed(self, writes: Collection[str] | None) -> "Site":
        """With no stores left to write but those named. None narrows nothing."""
        closed = {store: "read" for store in self.stores("write") if writes is not None and store not in writes}
        return replace(self, step=self.step.model_copy(update={"access": self.step.access | closed}))

    def stores(self, *access: str) -> list[Store]:
        return [store for store in STORES if self.step.access[store] in access]

    def workspace(self, reads: Collection[Path] = ()) -> Workspace:
        root, execution, config = self.plan.root, self.run / "execution", self.step.config
        writable = [root / store for store in self.stores("write")]
        readable = [root / name for name in (*self.stores("read", "write"), *config.read_paths)]
        readable += [root / "skills" / name for name in config.skills]
        aliases = {path.relative_to(root).parts[0]: root / path.relative_to(root).parts[0] for path in readable}
        aliases |= {store: root / store for store in STORES}
        env = {f"VAR_{name}": value for name, value in self.variables.items()}
        env["STEP_OUTPUT_DIR"] = str(self.folder)
        env["STEP_EXECUTION_DIR"] = str(self.parent.folder if self.parent else execution)
        env |= {"DB_PATH": str(root / "db" / "db.sqlite")} if self.step.access["db"] != "none" else {}
        # Scripts may live among the learnings, and no model is to rewrite one or to add one.
        scripts = [*self._script_folders(self.plan.steps)] if root / "learnings" in writable else []
        # A home that holds the run is not inside any folder that is granted here.
        private = [each for each in self.settings.private_paths if each.resolve() not in self.run.resolve().parents]
        return Workspace(
            self.folder,
            writable=(self.top.folder, *writable),
            readable=(execution, *readable, *reads),
            aliases=aliases | {"execution": execution, "shared": self.top.folder / "shared"},
            hints={root / store: HINT.format(store=store) for store in STORES},
            hidden=(*private, *(each for each in scripts if each not in reads)),
            env=env,
            confined=self.settings.sandbox,
        )

    def _script_folders(self, steps: Iterable[Step]) -> Iterator[Path]:
        """Where the loader found a script, or may take one next time: a step with no items can be a `regular` one."""
        for step in steps:
            if isinstance(step, Conversation) and (step.items or step.routes):
                calls = [call.script for item in step.items for call in getattr(item, "calls", ())]
                yield from self._script_folders([*(route.step for route in step.routes), *calls])
            elif isinstance(step, Conversation | Script):
                yield self.plan.root / "learnings" / step.id
                yield from [step.path.parent] if isinstance(step, Script) else []

    def snapshots(self) -> Snapshots:
        """Of its own files, the shared ones and its stores. Other calls' folders are theirs."""
        folders = [self.folder, *(self.plan.root / store for store in self.stores("write"))]
        folders += [self.top.folder / "shared"] if self.parent else []
        others = [self.folder / "agents", self.folder / "scripts", *self.settings.private_paths]
        others += [self.session] if self.session else []
        return Snapshots(self.settings.home, folders, others)

    def locate(self, name: str) -> Path:
        """The file that an output or a gate names. A link can't lead a gate to a file that the step may not read."""
        first, root = name.partition("/")[0], self.plan.root
        path = root / name if first in ROOT_FOLDERS and "/" in name else self.folder / name
        if first in ALSO_OWN and (self.folder / name).exists() and not self.is_fresh(path):
            path = self.folder / name
        if first in ("execution", "shared") and not path.exists():
            path = (self.run if first == "execution" else self.top.folder) / name
        try:
            return self.workspace(reads=[root / first] if first in ROOT_FOLDERS else []).resolve(str(path))
        except ToolError:
            raise ToolError("leads outside the folders that this step may use. Make it a plain file.") from None

    def is_fresh(self, path: Path) -> bool:
        given = (self.run, self.plan.root / "planning", self.plan.root / "variables")
        if any(path.is_relative_to(each.resolve()) for each in given):
            return True
        files = [each for each in (path, Path(f"{path}-wal"), *path.rglob("*")) if each.is_file()]
        since, archive = self.started, self.run / "archive"
        if archive.exists() and path in [(self.plan.root / name).resolve() for name in self.step.outputs]:
            since = archive.stat().st_ctime_ns  # an output in a store is not archived, and must be written again too
        return any(each.stat().st_ctime_ns >= since for each in files)
