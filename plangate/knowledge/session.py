"""The knowledge as one run sees it: chosen by its context, pinned to its worker, and refreshed once."""

from plangate.knowledge import Embedder, Knowledge, Passage, local_embedder, open_knowledge
from plangate.models.endpoint import AFFINITY
from plangate.prompts import data
from plangate.runtime.model_call import retrying
from plangate.runtime.scope import Scope, scope_of


async def knowledge_of(scope: Scope) -> Knowledge | None:
    """Refreshed for each turn or step, since a step may add to it."""
    if "search_knowledge" not in scope.tools:
        return None
    return await scope.session.once((scope.top.id, "knowledge"), lambda: _refreshed(scope))


async def _refreshed(scope: Scope) -> Knowledge | None:
    build = scope.session.build
    if (source := await scope.session.chosen(build.knowledge, scope.top.id)) is None:
        return None
    if source is not build.knowledge or (knowledge := build.kept.get("knowledge")) is None:
        knowledge = open_knowledge(source, build.settings.home, _embedder(build.settings.embedding_model))
    if source is build.knowledge:
        build.kept["knowledge"] = knowledge
    if unreadable := await knowledge.refresh(lambda done, total: scope.emit("indexing", done=done, total=total)):
        scope.emit("unreadable", files=unreadable)
    return knowledge


def _embedder(name: str | None) -> Embedder | None:
    if name is None:
        return None
    if name.partition(":")[0] == "local":
        return local_embedder(name.partition(":")[2] or None)

    async def embed(texts: list[str]) -> list[list[float]]:
        scope = scope_of()
        endpoint, headers = scope.session.build.models[name], {AFFINITY: scope.session.affinity}
        vectors: list[list[float]] = await retrying(scope, lambda: endpoint.embed(texts, headers))
        return vectors

    return Embedder(name, embed)


def shown(passage: Passage) -> str:
    place = " | ".join(filter(None, [passage.heading, f"page {passage.page}" if passage.page else ""]))
    return data(f"{place}\n{passage.text}".strip(), passage.source)
