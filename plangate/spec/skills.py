"""Skills: folders with a SKILL.md."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from plangate.spec.errors import InputError
from plangate.spec.files import errors_in, parse_yaml, read_text

FRONT = re.compile(r"(\s*---[ \t]*\n.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
MAIN = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"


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
