"""The critic: code checks the citations, and then a model with a context of its own judges the reply."""

import asyncio
import re
from collections.abc import Sequence
from itertools import chain, zip_longest

from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.errors import GraphBubbleUp

from plangate.knowledge import Knowledge
from plangate.knowledge.session import knowledge_of, shown
from plangate.models.errors import TooLongError
from plangate.prompts import clip, data, prompt, sections
from plangate.runtime.messages import is_reply, is_request, mark_of, notice, open_calls
from plangate.runtime.model_call import call_model
from plangate.runtime.replies import with_sound_calls
from plangate.runtime.scope import Scope
from plangate.runtime.state import State
from plangate.runtime.tool_call import call_tool, unknown_tool
from plangate.spec.errors import BudgetError, StorageError
from plangate.spec.verdict import ValidationResult, not_validated, rejected
from plangate.validation.citations import check_citations
from plangate.validation.evidence import fitted, gather

MAX_CALLS = 6
MAX_CLAIMS, MAX_PASSAGES = 8, 10
MAX_EVIDENCE = 120_000  # characters
SENTENCE = re.compile(r"(?<=[.!?])\s+|[\n。！？]+")


async def judge(scope: Scope, state: State, question: str, reply: str) -> ValidationResult:
    try:
        return await _judge(scope, state, question, reply)
    except (GraphBubbleUp, BudgetError, StorageError):
        raise
    except Exception as error:
        return not_validated(f"the critic failed. {scope.session.build.models.redact(str(error) or repr(error))}")


async def _judge(scope: Scope, state: State, question: str, reply: str) -> ValidationResult:
    now, earlier = await gather(scope, state)
    knowledge, conversation, passages = await knowledge_of(scope), _conversation(state), []
    if knowledge:
        known = "\n".join([conversation, question, *chain.from_iterable(now + earlier)])
        if problems := await check_citations(reply, knowledge, known):
            return rejected("\n".join(problems))
        passages = await _passages(knowledge, question, reply)
    checks = "\n".join(f"- {step['task']} Check: {step['check']}" for step in state.get("plan") or ())
    asked = state["messages"][state["turn"]["start"]].content
    attached = [each for each in asked if isinstance(each, dict) and each["type"] != "text"]

    def case(room: int) -> HumanMessage:
        about, room = f"{question} {reply}", max(room - len(reply), 4000)
        parts = {
            "Conversation so far": [conversation and data(clip(conversation, room // 8), "conversation")],
            "Question": [data(clip(question, room // 2), "user")],
            "Plan checks": [checks and data(clip(checks, room // 8), "plan")],
            "Passages": passages[: max(room // 6000, 2)],
            "Tool evidence": fitted(earlier, about, room // 12) + fitted(now, about, room // 2),
            "Reply to judge": [data(reply, "reply")],
        }
        headed = [sections(f"{title}:", *texts) for title, texts in parts.items() if any(texts)]
        text = sections(*headed, prompt("verdict_format"))
        return HumanMessage([*attached, {"type": "text", "text": text}] if attached else text)

    room = min(scope.settings.context_tokens * 2, MAX_EVIDENCE * 2)
    while True:
        message = await asyncio.to_thread(case, room)
        try:
            return await _verdict(scope, message, knowledge is not None)
        except TooLongError:
            if (room := min(room, len(message.text)) // 2) < 4000:
                raise


def _conversation(state: State) -> str:
    """What the question may refer to: the opening request, and the latest things that the user saw and said."""
    seen = [
        each
        for each in state["messages"][: state["turn"]["start"]]
        if is_request(each) or each.type == "system" or (is_reply(each) and mark_of(each) in (None, "unapproved"))
    ]
    kept = seen[:1] + seen[1:][-12:]
    return "\n".join(f"{'assistant' if each.type == 'ai' else 'user'}: {clip(each.text, 2000)}" for each in kept)


async def _passages(knowledge: Knowledge, question: str, reply: str) -> list[str]:
    """The best for each claim first, then the second best, and so on."""
    claims = [each for each in SENTENCE.split(reply) if len(each) > 8]
    size = -(-len(claims) // MAX_CLAIMS) or 1
    queries = [question, *(" ".join(claims[at : at + size]) for at in range(0, len(claims), size))]
    found = await asyncio.gather(*(knowledge.search(query[:2000], 3) for query in queries))
    ranked = dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*found))))
    return [shown(each) for each in list(ranked)[:MAX_PASSAGES]]


async def _verdict(scope: Scope, case: HumanMessage, can_search: bool) -> ValidationResult:
    tools = {
        tool.name: tool for tool in scope.session.build.critic_tools if can_search or tool.name == "submit_verdict"
    }
    # The default provider is never asked in place of a model that the user gave the agent.
    usual = scope.settings.model if "model" in scope.settings.model_fields_set else scope.model
    schemas, model = [each.schema for each in tools.values()], scope.settings.critic_model or usual
    messages, ids, reminded = list[BaseMessage]([case]), set[str](), False
    for _ in range(MAX_CALLS):
        reply = await call_model(scope, "critic", model, prompt("critic"), tuple(messages), schemas)
        if not (reply.tool_calls or reply.invalid_tool_calls):
            if reminded:
                break
            messages += [*([reply] if reply.text.strip() else []), notice(prompt("verdict_format"))]
            reminded = True
            continue
        messages += with_sound_calls(reply, ids)
        results = [
            await call_tool(
                scope, call, tools[name].run if (name := call["name"]) in tools else unknown_tool(tools), agent="critic"
            )
            for call in open_calls(messages)
        ]
        if verdict := _strictest([each.artifact for each in results]):
            return verdict
        messages += results
    return not_validated("the critic gave no verdict.")


def _strictest(artifacts: Sequence[object]) -> ValidationResult | None:
    verdicts = [each for each in artifacts if isinstance(each, ValidationResult)]
    return min(verdicts, key=lambda verdict: verdict.approved, default=None)
