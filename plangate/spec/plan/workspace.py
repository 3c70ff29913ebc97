"""The files around plan.json, and the checks that need them: variables, step configs, servers, skills, scripts."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.plan import text, written
from plangate.spec.plan.models import ROOT_FOLDERS, Config
from plangate.spec.plan.problems import Place, Problem
from plangate.spec.plan.reading import W, Written, read
from plangate.spec.skills import load_skills

MAX_GROUPS = 200
CONFIG = "planning/step_config.json"
_TIERS: dict[str | None, Any] = {"high": 1, "medium": 2, "low": 3}
# Custom tools that stand for the file and command tools which every step has.
_OWN_TOOLS = ("*", "execute_shell_command", "diff_patch_workspace_file", "read_workspace_file", "list_workspace_files")


def within(model: Written | None) -> Iterator[Written]:
    """A model and all those inside it."""
    if model is not None:
        yield model
        for value in vars(model).values():
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, Written):
                    yield from within(each)


def distinct(what: str, named: Iterable[tuple[str, Place]], folders: bool = True) -> None:
    """Report names that repeat, also in another case, and those that can't be a folder's."""
    seen: dict[str, tuple[str, Place]] = {}
    for name, at in named:
        if folders and name and not text.is_safe_id(name):
            at.report(f"{name[:150]!r} is not a safe folder name. Use up to 120 letters, digits, '-', '_' and '.'.")
        first, where = seen.setdefault(unicodedata.normalize("NFC", name).casefold(), (name, at))
        if name and where is not at:
            how = "it is also" if first == name else f"it differs only by case from {first!r}"
            at.report(f"Duplicate {what} {name!r}: {how} at {where.path}.")


class Workspace:
    """One workflow's folder, while its plan is being loaded."""

    def __init__(self, root: Path, found: dict[Problem, None], config: Path | None = None) -> None:
        self.root, self.found = root, found
        self.unreadable: set[type[Written]] = set()
        manifest = self._read(written.Manifest, "workflow.json")
        self.layout = manifest.code_layout_version if manifest else 0
        if manifest and self.layout > 1:
            (manifest.at / "code_layout_version").report(f"Version {self.layout} is newer than plangate reads (1).")
        self.config_file = self._read(written.ConfigFile, config.as_posix() if config else CONFIG, "steps")
        entries = self.config_file.steps if self.config_file else []
        distinct("config for step", ((entry.id, entry.at / "id") for entry in entries), folders=False)
        self.configs = {entry.id: entry for entry in entries}
        mcp = self._read(written.McpFile, "mcp.json")
        self._servers = mcp.mcpServers if mcp else {}
        for server in self._servers.values():
            server.need("command", "url")
        self.selected_servers: dict[str, dict[str, Any]] = {}
        self.variables: dict[str, str] = {}
        self.groups: dict[str, dict[str, str]] = {}
        self.answers: set[str] = set()
        self.used: set[str] = set()

    def _read(self, model: type[W], name: str, bare_list: str = "") -> W | None:
        if not os.path.lexists(self.root / name):
            return None
        content = read(model, self.root / name, Place(self.found, name), bare_list)
        if content is None:
            self.unreadable.add(model)
        return content

    def read_variables(self, given: text.Variables, answers: Iterable[str]) -> None:
        """`answers` names the variables that human_input steps set while the plan runs."""
        file = self._read(written.VariablesFile, "variables/variables.json", "variables")
        declared, groups = (file.variables, file.groups) if file else ([], [])
        overrides = _values(given, Place(self.found, "--var"))
        for variable in declared:
            if variable.name in self.variables:
                (variable.at / "name").report(f"Duplicate variable {variable.name!r}.")
            self.variables |= _values({variable.name: variable.value}, variable.at) if variable.name else {}
        distinct("group", ((group.name or group.group_id, group.at / "name") for group in groups))
        for group in groups:
            group.need("name", "group_id")
            values = _values(group.values, group.at / "values")
            if group.enabled:
                self.groups[group.name or group.group_id] = self.variables | values | overrides
        if file and groups and not 0 < len(self.groups) <= MAX_GROUPS:
            (file.at / "groups").report(f"Between 1 and {MAX_GROUPS} groups must be enabled, not {len(self.groups)}.")
            self.groups = {}
        self.variables |= overrides
        self.groups = self.groups or {"default": dict(self.variables)}
        self.answers = set(answers)
        self.declared = {variable.name for variable in declared} | self.answers
        self._trials = {name: dict.fromkeys(self.answers, "a1") | values for name, values in self.groups.items()}

    def check(self, at: Place, value: str, filler: Callable[[str, text.Variables], object] = text.fill) -> str:
        """Fill the text as each group would, and report what goes wrong. Returns it as it was."""
        names = dict.fromkeys(text.VARIABLE.findall(value))
        self.used.update(names)
        if not value or (names and written.VariablesFile in self.unreadable):
            return value
        failed: dict[str, list[str]] = {}
        for group, values in self._trials.items() if names else [("", {})]:
            missing = [name for name in names if name not in values]
            for name in missing:
                failed.setdefault(text.no_value(name, values if len(self.found) < 100 else ()), []).append(group)
            try:
                filler(value, values | dict.fromkeys(missing, "a1") if missing else values)
            except InputError as error:
                failed.setdefault(str(error), []).append(group)
        for message, groups in failed.items():
            some = names and len(groups) < len(self.groups)
            at.report(f"In group {', '.join(groups)}: {message}" if some else message)
        return value

    def check_text(self, file: Written | None) -> None:
        """Check every field whose annotation names a filler."""
        for model in within(file):
            for name in model.model_fields_set:
                if filler := text.fillers(type(model))[name]:
                    value = getattr(model, name)
                    self.check(model.at / name, "\n".join(value) if isinstance(value, list) else value, filler)

    def check_overrides(self, given: text.Variables) -> None:
        """A slip in `--var` would otherwise leave the default in force. Other extras may be meant for scripts."""
        known = self.declared | self.used
        for name in given:
            if name not in known and did_you_mean(name, known - given.keys()):
                (Place(self.found, "--var") / name).unknown("variable", name, known)

    def name(self, at: Place, name: str) -> str:
        """A checked file name. An absolute one is taken only within the workflow's own folders."""
        name = name.strip().removeprefix("./")
        inside = name.removeprefix(f"{self.root.as_posix()}/")
        if inside.partition("/")[0] in ROOT_FOLDERS:
            name = inside
        return self.check(at, name, text.fill_name)

    def names(self, at: Place, names: list[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.name(at / n, name) for n, name in enumerate(names) if name.strip()))

    def script(self, ids: Iterable[str], layout: int) -> Path | None:
        paths = (self.root / ("code" if layout else "learnings") / id / "main.py" for id in ids if text.is_safe_id(id))
        return next(filter(os.path.isfile, paths), None)

    def config(self, source: written.AgentConfig | None, critic: bool) -> Config:
        if source is None:
            return Config(critic=critic)
        for index, tool in enumerate(source.enabled_custom_tools):
            category, _, name = tool.partition(":")
            if not category.startswith("workspace") or name not in _OWN_TOOLS:
                (source.at / "enabled_custom_tools" / index).report(
                    f"The custom tool {tool!r} is not supported. Offer it from a server in mcp.json."
                )
        sound: list[Path] = []
        for index, skill in enumerate(source.enabled_skills):
            if not text.is_safe_id(skill) or not os.path.isfile(self.root / "skills" / skill / "SKILL.md"):  # noqa: PTH113
                known = [path.parent.name for path in self.root.glob("skills/*/SKILL.md")]
                (source.at / "enabled_skills" / index).unknown("skill", skill, known, "It needs skills/NAME/SKILL.md.")
                continue
            try:
                load_skills(skill, [*sound, self.root / "skills" / skill])
                sound.append(self.root / "skills" / skill)
            except InputError as error:
                (source.at / "enabled_skills" / index).report(" ".join(str(error).split("\n")))
        tools = self._tools(source)
        if (llm := source.execution_llm) and any(llm.plain.values()):
            llm.need("model_id")
        return Config(
            provider=(llm.provider or None) if llm else None,
            model=(llm.model_id or None) if llm else None,
            tier=_TIERS.get(source.execution_tier),
            max_turns=source.execution_max_turns or None,
            servers=tuple(dict.fromkeys(tool.partition(":")[0] for tool in tools)),
            tools=tools,
            skills=tuple(dict.fromkeys(source.enabled_skills)),
            read_paths=self.names(source.at / "additional_read_paths", source.additional_read_paths),
            learning_objective=source.learning_objective.strip(),
            knowledgebase_contribution=source.knowledgebase_contribution.strip(),
            parallel_tools=not source.disable_parallel_tool_execution,
            critic=critic or source.critic,
        )

    def _tools(self, source: written.AgentConfig) -> tuple[str, ...]:
        """A selected server gives all its tools, unless some of them are selected by name."""
        narrowed = {tool.partition(":")[0] for tool in source.selected_tools}
        wanted = [(source.at / "selected_tools" / n, tool) for n, tool in enumerate(source.selected_tools)]
        for index, server in enumerate(source.selected_servers):
            if server not in narrowed and server != "NO_SERVERS":
                wanted.append((source.at / "selected_servers" / index, f"{server}:*"))
        for at, tool in wanted:
            server, _, name = tool.partition(":")
            if not name:
                at.report(f"Write {tool!r} as server:tool or server:*.")
            elif server in self._servers:
                self.selected_servers[server] = self._servers[server].plain
            elif written.McpFile not in self.unreadable:
                at.unknown("server", server, self._servers, "Servers are listed under mcpServers in mcp.json.")
        return tuple(dict.fromkeys(tool for _, tool in wanted))


def _values(values: Mapping[str, Any], at: Place) -> dict[str, str]:
    """Variables as text. They also go into scripts' environments, which limits their names and values."""
    for name, value in values.items():
        if not text.VARIABLE.fullmatch(f"{{{{{name}}}}}"):
            at.report(f"{name!r} is no variable name. Use letters, digits and '_', and start with a letter.")
        elif isinstance(value, str) and re.search(r"[\0\ud800-\udfff]", value):
            at.report(f"The value of {name} holds a NUL, or bytes that are not text.")
    return {name: text.printed(value) for name, value in values.items() if value is not None}
