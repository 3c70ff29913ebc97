"""The options that commands share, and what they are turned into. `main` reports any PlangateError."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from plangate.cli.output import note
from plangate.spec.errors import InputError, explain

if TYPE_CHECKING:
    from plangate.spec.settings import Settings
    from plangate.spec.team import Team

DATA = Path(__file__).parent / "data"

Model = Annotated[str | None, Option("--model", metavar="NAME", help="A model's name, or provider:name.")]
TeamFile = Annotated[Path | None, Option("--team", metavar="FILE", help="A team file. Default: the built-in team.")]
Docs = Annotated[Path | None, Option("--docs", metavar="DIR", help="A folder of documents to answer from.")]
Thread = Annotated[str | None, Option("--thread", metavar="ID", help="The conversation's id.")]
Json = Annotated[bool, Option("--json", help="Print the result, or the error, as JSON.")]
Variables = Annotated[list[str] | None, Option("--var", metavar="NAME=VALUE", help="Set a variable. Repeatable.")]


def load_settings(kind: Any = None, /, **given: Any) -> "Settings":
    """The settings, with each given value that is not None in place of the user's."""
    from pydantic import ValidationError

    from plangate.spec.settings import Settings

    try:
        settings: Settings = (kind or Settings)(**{name: each for name, each in given.items() if each is not None})
    except ValidationError as error:
        raise InputError(
            f"A setting (PLANGATE_<NAME>, in the environment or .env) is wrong. {explain(error)}"
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(f".env: byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"A setting must be JSON: {error} ({error.__cause__}).") from None
    return settings


def load_team(file: Path | None, docs: Path | None) -> "Team":
    from plangate.spec import team_file

    overrides = {"knowledge": docs.expanduser().absolute()} if docs else {}
    team = team_file.load_team(file.expanduser() if file else DATA / "team.yaml", **overrides)
    if isinstance(folder := team.knowledge, Path):
        from plangate.knowledge.folder import check_folder
        from plangate.knowledge.walk import walk

        check_folder(folder)
        if not any(walk(folder.resolve(), skip=Path())):
            note(
                f"{folder} holds no documents to search. Hidden files, links and what .gitignore excludes are left out."
            )
    return team


def variables_of(pairs: list[str] | None) -> dict[str, str]:
    if wrong := [pair for pair in pairs or () if pair.find("=") < 1]:
        raise InputError(f"--var takes NAME=VALUE, not {wrong[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs or ())
