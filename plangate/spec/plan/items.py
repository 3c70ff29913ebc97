"""Written schemas and items into the models that run, and the stores that they declare."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from plangate.spec.plan import models, text, written
from plangate.spec.plan.models import STORES, Access, Store, store_of
from plangate.spec.plan.reading import Written
from plangate.spec.plan.workspace import Workspace, distinct

MAX_FILES = 20
MAX_CHECKS = 100
_KINDS: dict[str, Store] = {**{store: store for store in STORES}, "learning": "learnings"}


def typed(source: Written, kind: str, fields: Mapping[str, Collection[str]], what: str) -> bool:
    """Whether the type is known. Fields that only other types would act on are reported."""
    if kind not in fields:
        (source.at / "type").unknown(f"{what} type", kind, fields, f"The types are {', '.join(fields)}.")
        return False
    for name in sorted(source.model_fields_set.difference(fields[kind])):
        owners = [each for each in fields if name in fields[each]]
        if owners and getattr(source, name) not in (0, [], {}, "text"):
            (source.at / name).report(f"A {kind} {what} would ignore {name!r}, which is for {', '.join(owners)}.")
    return True


def schema(workspace: Workspace, source: written.Schema | None) -> models.Schema:
    if source is None:
        return models.Schema()
    if len(source.files) > MAX_FILES:
        (source.at / "files").report(f"A schema may name at most {MAX_FILES} files, not {len(source.files)}.")
    files, db = [], []
    for file in source.files:
        file.need("file_name", "path")
        if file.file_name and file.path and file.file_name != file.path:
            (file.at / "path").report("Give 'file_name' or 'path', not two different names.")
        name = workspace.name(file.at / ("path" if file.path else "file_name"), file.path or file.file_name)
        files.append(models.FileRule(name=name, must_exist=file.must_exist, checks=_checks(file, file.json_checks)))
    for rule in source.db:
        _ordered(rule, "rows")
        db.append(models.DbRule.model_validate(dict(rule) | {"checks": _checks(rule, rule.checks)}))
    return models.Schema(files=tuple(files), db=tuple(db))


def _checks(rule: Written, sources: list[written.Check]) -> tuple[models.Check, ...]:
    if len(sources) > MAX_CHECKS:
        rule.at.report(f"A rule may have at most {MAX_CHECKS} checks, not {len(sources)}.")
    checks = []
    for source in sources:
        _ordered(source, "length")
        _ordered(source, "value")
        fields = {name: value for name, value in source if value is not None}
        if (compare := fields.pop("consistency_check", None)) and compare.compare_with_path:
            compare.need("type")
            fields |= {"consistency": compare.type or "", "compare_with_path": compare.compare_with_path}
        checks.append(models.Check(**fields))
    return tuple(checks)


def _ordered(rule: Written, what: str) -> None:
    low, high = getattr(rule, f"min_{what}"), getattr(rule, f"max_{what}")
    if low is not None and high is not None and low > high:
        (rule.at / f"min_{what}").report(f"Nothing can pass: {low} is more than max_{what}, {high}.")


def items(
    workspace: Workspace,
    sources: list[written.Item],
    own_schema: models.Schema,
    script_for: Callable[[written.Call], models.Script | None],
) -> Iterator[models.Item]:
    distinct("item id", ((source.id, source.at / "id") for source in sources), folders=False)
    for id, source in zip(_ids(sources, "item"), sources, strict=True):
        common: dict[str, Any] = {"id": id, "title": source.title, "writes": _writes(source)}
        if source.type in ("code", "file"):
            (source.at / "type").report(
                f"Items of type {source.type!r} are not supported. Use a regular step or a scripted item for code, "
                "and context_dependencies for files."
            )
        elif not typed(source, source.type, written.ITEM_FIELDS, "item"):
            continue
        elif source.type == "prevalidation":
            own = source.validation_schema or source.prevalidation
            if not (own_schema or own or source.has("validation_schema") or source.has("prevalidation")):
                source.at.report("This gate has nothing to check. Give it, or its step, a validation_schema.")
            yield models.Gate(**common, validation_schema=schema(workspace, own) if own else own_schema)
        elif source.type == "scripted":
            source.need("scripted_steps")
            distinct("item id", [(id, source.at / "id")])
            calls = tuple(_calls(workspace, source.scripted_steps, script_for))
            yield models.Scripted(**common, calls=calls, max_parallel=source.max_parallel or 1)
        elif source.type == "foreach":
            source.need("source_sql")
            source.need("message")
            common["message"] = workspace.check(source.at / "message", source.message, text.fill_row)
            yield models.Foreach(**common, source_sql=source.source_sql, max_iterations=source.max_iterations or None)
        else:
            source.need("message")
            yield models.Message(**common, message=workspace.check(source.at / "message", source.message))


def _ids(sources: Sequence[written.Item | written.Call], prefix: str) -> Iterator[str]:
    taken = {source.id.casefold() for source in sources}
    for number, source in enumerate(sources, 1):
        made = f"{prefix}-{number}"
        while made in taken:
            made += "_"
        yield source.id or made


def _writes(source: written.Item) -> tuple[Store, ...] | None:
    if stores := tuple(store for store in STORES if getattr(source.write_access, store, False)):
        return stores
    # Other kinds, such as "execution", are only labels; a slip in one of these would widen what the turn can write.
    if source.kind not in _KINDS and get_close_matches(source.kind.lower(), [*_KINDS, "database"], cutoff=0.8):
        (source.at / "kind").unknown("kind", source.kind, _KINDS, "Stores are learning, knowledgebase and db.")
    return (_KINDS[source.kind],) if source.kind in _KINDS else None


def _calls(
    workspace: Workspace, sources: list[written.Call], script_for: Callable[[written.Call], models.Script | None]
) -> Iterator[models.Call]:
    distinct("call id", ((source.id, source.at / "id") for source in sources))
    for id, source in zip(_ids(sources, "call"), sources, strict=True):
        if script := script_for(source):
            call = models.Call(id=id, script=script, parameters=source.parameters and source.plain["parameters"])
            _check_call(workspace, source, call)
            yield call


def _check_call(workspace: Workspace, source: written.Call, call: models.Call) -> None:
    both = (call.parameters, call.script.parameters)

    def launch(_: str, variables: text.Variables) -> None:
        given, declared = text.fill_all(both, variables, text.fill)
        if workspace.answers.isdisjoint(text.VARIABLE.findall(repr(both))):
            call.script.model_copy(update={"parameters": declared}).arguments(given)

    workspace.check(source.at / "parameters", repr(both), launch)


def access(step: models.BaseStep, source: written.Step, config: written.AgentConfig | None) -> dict[Store, Access]:
    """Each store's access: its key in the config, or else the least that the step's own declarations need."""
    own = step.items if isinstance(step, models.Conversation) else ()
    gates = [step.validation_schema, *(item.validation_schema for item in own if isinstance(item, models.Gate))]
    inputs = {store_of(name) for name in (*step.dependencies, getattr(step, "source_file", None) or "")}
    outputs: set[str | None] = {store_of(name) for name in step.outputs}
    reads = inputs | {"db" for item in own if isinstance(item, models.Foreach)}
    # A step must be able to repair what its gates check.
    writes = outputs | {store_of(file.name) for gate in gates for file in gate.files}
    writes |= {"db" for gate in gates if gate.db} | {store for item in own for store in item.writes or ()}
    writes |= {"learnings"} if step.config.learning_objective else set()
    writes |= {"knowledgebase"} if step.config.knowledgebase_contribution else set()
    result: dict[Store, Access] = {}
    for store in STORES:
        declared = getattr(config, f"{store}_access", None)
        level = declared or ("write" if store in writes else "read" if store in reads else "none")
        locked = store == "learnings" and config is not None and config.lock_learnings
        result[store] = "none" if level == "none" else "read" if level == "read" or locked else "write"
        if store in outputs and result[store] != "write":
            (source.at / "context_output").report(f"An output is in {store}/, which the config makes unwritable.")
        if store in inputs and result[store] == "none":
            (source.at / "context_dependencies").report(f"An input is in {store}/, but {store}_access is 'none'.")
    return result
