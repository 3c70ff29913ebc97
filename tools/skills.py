"""Skills: folders with a SKILL.md. The prompt lists them, and a tool reads them when they are needed."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, Field

from plangate.prompts import prompt, sections
from plangate.runtime.role import Tool
from plangate.spec.errors import InputError, ToolError, did_you_mean
from plangate.spec.files import errors_in, parse_yaml, read_text
from plangate.spec.tool import tool
from plangate.tools.functions import as_tool

FRONT = re.compile(r"(\s*---[ \t]*\n.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
MAIN = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
MAX_LISTED = 200


class Front(BaseModel, str_strip_whitespace=True):
    name: str = Field(pattern=r"^[\w][\w .:-]{0,63}$")
    description: str = Field(min_length=1, max_length=1024)


@dataclass(frozen=True)
class Skill:
    folder: Path
    description: str
    body: str

    def files(self) -> Iterator[str]:
        """Not hidden ones, nor links that lead out of the folder."""
        for path in sorted(self.folder.rglob("*")):
            real = path.resolve()
            if real.is_file() and real.is_relative_to(self.folder):
                names = (*path.relative_to(self.folder).parts, *real.relative_to(self.folder).parts)
                if not any(name.startswith(".") for name in names):
                    yield path.relative_to(self.folder).as_posix()


def load_skills(place: str, folders: Iterable[Path]) -> dict[str, Skill]:
    """Each folder is a skill, or holds skills."""
    skills: dict[str, Skill] = {}
    for folder in folders:
        if not (paths := sorted(folder.glob(MAIN)) or sorted(folder.glob(f"*/{MAIN}"))):
            raise InputError(f"{place}: there is no SKILL.md in {folder}, or in a folder directly below it.")
        for path in paths:
            with errors_in(path):
                parts = FRONT.match(read_text(path))
                if not (parts and isinstance(fields := parse_yaml(parts[1]), dict)):
                    raise InputError("it must begin with `name:` and `description:` lines, between two lines of ---.")
                skill_folder = path.parent.resolve()
                front = Front.model_validate({"name": skill_folder.name} | fields)
                skill = Skill(skill_folder, " ".join(front.description.split()), parts[2].strip())
                if (first := skills.setdefault(front.name, skill)) != skill:
                    raise InputError(f"the skill in {first.folder} is named {front.name!r} too. Rename one.")
    return dict(sorted(skills.items()))


def catalog(skills: dict[str, Skill]) -> str:
    return prompt("skills", catalog="\n".join(f"- {name}: {each.description}" for name, each in skills.items()))


def reader(skills: dict[str, Skill]) -> Tool:
    @tool(effect="read")
    def read_skill(name: str, file: str = "SKILL.md") -> str:
        """Read a skill's instructions, or one of its other files."""
        if (skill := skills.get(name)) is None:
            raise ToolError(prompt("unknown_skill", name=name, known=", ".join(skills)))
        others, file = [each for each in skill.files() if each.upper() != "SKILL.MD"], file.removeprefix("./")
        if file.upper() in ("", "SKILL.MD"):
            listed = ", ".join(islice(others, MAX_LISTED))
            return sections(skill.body, listed and prompt("skill_files", files=listed))
        if file not in others:
            raise ToolError(prompt("unknown_skill_file", name=name, file=file) + did_you_mean(file, others))
        with errors_in(file):
            return read_text(skill.folder / file)

    return as_tool(read_skill)
