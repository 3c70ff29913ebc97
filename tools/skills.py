"""The prompt lists an agent's skills, and a tool reads them when they are needed."""

from itertools import islice

from plangate.prompts import prompt, sections
from plangate.runtime.role import Tool
from plangate.spec.errors import ToolError, did_you_mean
from plangate.spec.files import errors_in, read_text
from plangate.spec.skills import Skill
from plangate.spec.tool import tool
from plangate.tools.functions import as_tool

MAX_LISTED = 200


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
