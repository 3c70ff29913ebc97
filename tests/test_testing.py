"""The scripted server and model, driven by real clients."""

import asyncio
import json
import threading

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage, SystemMessage

from plangate.spec.errors import InputError, ProviderError
from plangate.testing import Call, Fault, Reply, ScriptedModel, ScriptedServer, ScriptError, call, verdict
from plangate.testing.provider import PrefixCache

USER = {"role": "user", "content": "Hello"}
SYSTEM = {"role": "system", "content": "You are lead, who answers."}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
USAGE = {"stream_options": {"include_usage": True}}


def asking(*ids, arguments="{}"):
    calls = [{"id": each, "type": "function", "function": {"name": "look", "arguments": arguments}} for each in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "found"}


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False) as client:
        yield client


@pytest.fixture
def post(http):
    def send(server, messages=(USER,), headers=None, timeout=30, **body):
        body = {"model": "m", "messages": list(messages), **body}
        return http.post(f"{server.url}/chat/completions", json=body, headers=headers, timeout=timeout)

    return send


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def text(response):
    return response.json()["choices"][0]["message"]["content"]


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_openai_sdk_reads_the_same_reply_whole_and_streamed():
    reply = Reply("Grüße " * 20, [call("look", name="é" * 40), verdict(False, "No.", "error")], reasoning="Hm. " * 9)
    with ScriptedServer(reply) as server, openai.OpenAI(base_url=server.url, api_key="-") as client:
        whole = client.chat.completions.create(model="m", messages=[SYSTEM, USER], tools=TOOLS)
        with client.chat.completions.stream(model="m", messages=[SYSTEM, USER], **USAGE) as stream:
            streamed = stream.get_final_completion()
    for completion, request in zip((whole, streamed), server.requests, strict=True):
        [choice] = completion.choices
        assert (choice.message.content, choice.message.reasoning_content) == (reply.text, reply.reasoning)
        assert [json.loads(each.function.arguments) for each in choice.message.tool_calls] == [
            {"name": "é" * 40},
            {"approved": False, "feedback": "No.", "failure_kind": "error"},
        ]
        assert choice.finish_reason == "tool_calls"
        assert completion.usage.prompt_tokens == request.prompt_tokens > 0
    assert whole.usage.completion_tokens == streamed.usage.completion_tokens > 0
    assert len({each.id for done in (whole, streamed) for each in done.choices[0].message.tool_calls}) == 4


def test_a_request_says_what_was_sent(post):
    with ScriptedServer(lambda request: f"{request.agent} {request.turn} {request.last}") as server:
        reply = post(server, [SYSTEM, USER, asking("a"), result("a")], {"X-Model-Affinity": "t1"}, tools=TOOLS)
    [request] = server.requests
    assert text(reply) == "lead 1 found"
    assert (request.model, request.system, request.tools) == ("m", SYSTEM["content"], ["look"])
    assert request.headers["X-Model-Affinity"] == request.headers.get("x-model-affinity") == "t1"
    assert request.raw == reply.request.content


def test_each_agent_follows_its_own_part(post):
    with ScriptedServer({"lead": ["one", "two"], "critic": "three", "*": lambda request: request.agent}) as server:
        names = ["lead", "critic", "other", "lead", "critic"]
        replies = [text(post(server, [{"role": "system", "content": f"You are {name}. Go."}, USER])) for name in names]
    assert replies == ["one", "three", "other", "two", "three"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([], "Request 1, from lead.*no step left.*Hello"),
        (["one", "two"], "unused steps.*two"),
        ({"critic": "ok"}, "parts only for critic"),
        (lambda request: 1 / 0, "ZeroDivisionError"),
        (lambda request: None, "a step is text.*not None"),
    ],
)
def test_a_script_that_was_not_followed_fails_although_the_client_ignores_it(post, script, message):
    with pytest.raises(ScriptError, match=message), ScriptedServer(script) as server:
        post(server, [SYSTEM, USER])


def test_an_error_in_the_block_is_kept_and_gets_the_script_error_as_a_note(post):
    with pytest.raises(httpx.HTTPStatusError) as caught, ScriptedServer([]) as server:
        post(server).raise_for_status()
    assert "no step left" in caught.value.__notes__[0]


def test_broken_calls_are_sent_as_written(post):
    with ScriptedServer(Reply(calls=[Call("a", '{"x', id=""), Call("b", id="7")], finish_reason="length")) as server:
        [choice] = post(server).json()["choices"]
    assert choice["finish_reason"] == "length"
    sent = [(each.get("id"), each["function"]["arguments"]) for each in choice["message"]["tool_calls"]]
    assert sent == [(None, '{"x'), ("7", "{}")]


@pytest.mark.parametrize(
    ("usage", "options", "counts"),
    [("final", USAGE, [8]), ("final", {}, []), ("absent", USAGE, []), ("cumulative", USAGE, [0, 4, 8, 8, 8])],
)
def test_usage_in_a_stream(post, usage, options, counts):
    with ScriptedServer(Reply("x" * 32, usage=usage)) as server:
        *chunks, done = events(post(server, stream=True, **options))
    assert done == "[DONE]"
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks if "usage" in chunk] == counts


def test_an_http_fault(post):
    with ScriptedServer([Fault(429, "Slow down.", retry_after=2), Fault(502, body="<html>")]) as server:
        limited, gateway = post(server), post(server, stream=True)
    assert (limited.status_code, limited.headers["retry-after"]) == (429, "2")
    assert limited.json()["error"]["message"] == "Slow down."
    assert (gateway.status_code, gateway.text) == (502, "<html>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "error", "timeout"),
    [
        (Fault("reset"), httpx.ReadError, 30),
        (Fault("drop"), httpx.RemoteProtocolError, 30),
        (Fault("stall"), httpx.ReadTimeout, 0.3),
        (Fault("stall", partial=call("look", key="a")), httpx.ReadTimeout, 0.3),
    ],
)
def test_a_broken_connection(post, fault, error, timeout, stream):
    with ScriptedServer([fault, "better"]) as server:
        with pytest.raises(error):
            post(server, stream=stream, timeout=timeout)
        assert text(post(server)) == "better"


def test_failures_under_status_200(post):
    unfinished = Fault("unfinished", partial="x" * 64)
    with ScriptedServer([Fault("error", "Lost."), Fault("empty"), unfinished] * 2) as server:
        error, empty, cut = (post(server).raise_for_status().json() for _ in range(3))
        assert (error["error"]["message"], empty["choices"], cut["choices"][0]["finish_reason"]) == ("Lost.", [], None)
        error, empty, cut = (events(post(server, stream=True).raise_for_status()) for _ in range(3))
    assert error[-1]["error"]["message"] == "Lost."
    assert [chunk["choices"] for chunk in empty[:-1]] == [[]]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in cut) == "x" * 32
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in cut)


def test_an_unknown_fault_is_refused():
    with pytest.raises(InputError, match=r"stall.*'hang'"):
        Fault("hang")


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "at least one"),
        ([USER, asking("a")], "have no results"),
        ([USER, asking("a", "b"), result("a"), USER, result("b")], "messages[3]: the tool calls ['b'] need"),
        ([USER, asking("a"), result("a"), result("a")], "answers no open tool call"),
        ([USER, result("a")], "answers no open tool call"),
        ([USER, asking("a", "a")], "missing or repeated"),
        ([USER, asking("a"), result("a"), asking("a"), result("a")], "missing or repeated"),
        ([USER, asking(""), result("")], "missing or repeated"),
        ([USER, SYSTEM], "only the first"),
        ([SYSTEM, SYSTEM, USER], "only the first"),
        ([USER, asking("a", arguments='{"x'), result("a")], "not a JSON object"),
        ([USER, {"role": "assistant", "content": ""}, USER], "needs content or tool calls"),
        ([{"role": "developer", "content": "x"}], "unknown role"),
        ([{"content": "x"}], "malformed"),
    ],
)
def test_a_malformed_history_is_refused_and_uses_no_step(post, messages, problem):
    with ScriptedServer(["ok"]) as server:
        refusal = post(server, messages)
        assert text(post(server, [SYSTEM, USER, asking("a", "b"), result("b"), result("a")])) == "ok"
    assert refusal.status_code == 400
    assert server.refused == [refusal.json()["error"]["message"]]
    assert problem in server.refused[0]


def test_the_history_check_can_be_turned_off(post):
    with ScriptedServer("ok", check_history=False) as server:
        assert text(post(server, [USER, SYSTEM])) == "ok"


def test_reasoning_must_come_back_while_thinking_with_tools(post):
    with ScriptedServer(call("look"), needs_reasoning=True) as server:
        sent = post(server, tools=TOOLS).json()["choices"][0]["message"]
        assert post(server, [USER, sent, result(sent["tool_calls"][0]["id"])], tools=TOOLS).status_code == 200
        bare = [USER, asking("a"), result("a")]
        assert post(server, bare, tools=TOOLS, thinking={"type": "disabled"}).status_code == 200
        assert "reasoning_content" in post(server, bare, tools=TOOLS).json()["error"]["message"]


def test_key_fields_and_context_are_enforced(post):
    key = {"Authorization": "Bearer k"}
    with ScriptedServer(["ok"], api_key="k", known_fields=["stream"], context_tokens=100) as server:
        assert post(server).status_code == 401
        assert "thinking" in post(server, headers=key, thinking={}).json()["error"]["message"]
        overflow = post(server, [{"role": "user", "content": "x" * 400}], key)
        assert (overflow.status_code, overflow.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert text(post(server, headers=key, stream=False)) == "ok"


def test_affinity_keeps_a_conversation_on_the_worker_that_has_its_prefix(post):
    def cached_counts(headers):
        with ScriptedServer("ok", workers=8) as server:
            counts = [cached(post(server, [USER] * turn, headers)) for turn in range(1, 9)]
        return counts, [request.prompt_tokens for request in server.requests]

    pinned, prompts = cached_counts({"X-Model-Affinity": "t1"})
    assert pinned == pytest.approx([0, *prompts[:-1]], abs=1)
    assert sum(cached_counts({})[0]) < sum(pinned)


def test_other_tools_or_another_model_miss_the_cache(post):
    with ScriptedServer("ok") as server:
        post(server)
        assert cached(post(server)) > 0
        assert cached(post(server, tools=TOOLS)) == cached(post(server, model="other")) == 0


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=8).map(str.encode), max_size=20))
def test_the_cache_finds_the_longest_prefix_of_any_earlier_prompt(prompts):
    cache = PrefixCache()
    for n, prompt in enumerate(prompts):
        known = [size for size in range(len(prompt) + 1) for old in prompts[:n] if old.startswith(prompt[:size])]
        assert cache.add(prompt) == max(known, default=0)


@pytest.mark.parametrize("stream", [False, True])
def test_no_reply_comes_sooner_than_the_latency_model_allows(post, stream):
    with ScriptedServer(Reply("x" * 80, delay=0.02), first_token=0.03, tokens_per_second=400) as server:
        post(server, stream=stream)
    [request] = server.requests
    assert request.ended - request.started >= 0.099


async def test_hundreds_of_requests_are_open_at_once():
    body = json.dumps({"messages": [USER]}).encode()

    async def ask():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        response = await reader.read()
        writer.close()
        return response

    with ScriptedServer(Reply("together", when=lambda: len(server.requests) == 300), keep_bodies=False) as server:
        responses = await asyncio.gather(*(ask() for _ in range(300)))
    assert all(b"together" in response for response in responses)
    assert all(request.raw == b"" and request.prompt_tokens for request in server.requests)


def test_a_connection_is_kept_alive(post):
    with ScriptedServer("ok") as server:
        first, second = (post(server, stream=True).extensions["network_stream"] for _ in range(2))
    assert first is second


def test_leaving_ends_held_requests_and_the_thread(post, caplog):
    with ScriptedServer(Reply(when=lambda: False)) as server, pytest.raises(httpx.ReadTimeout):
        post(server, timeout=0.2)
    assert "scripted-server" not in [thread.name for thread in threading.enumerate()]
    assert not caplog.records


def test_a_condition_that_raises_fails_the_script(post):
    with pytest.raises(ScriptError, match="ZeroDivisionError"), ScriptedServer(Reply(when=lambda: 1 / 0)) as server:
        assert post(server).status_code == 400


def test_embeddings_are_near_when_words_are_shared():
    with ScriptedServer([]) as server, openai.OpenAI(base_url=server.url, api_key="-") as client:
        data = client.embeddings.create(model="e", input=["Red apples", "apples, red", "blue trains"]).data
    one, same, other = (each.embedding for each in data)
    assert one == same
    assert sum(a * a for a in one) == pytest.approx(1)
    assert sum(a * b for a, b in zip(one, other, strict=True)) == 0
    assert (len(server.embedding_requests), server.requests) == (1, [])


def test_settings_point_at_the_server_and_carry_no_real_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLANGATE_API_KEY", "real")
    (tmp_path / ".env").write_text("PLANGATE_MAX_DEPTH=9")
    with ScriptedServer([]) as server:
        made = server.settings(model="other")
    assert (made.base_url, made.model, made.max_depth, made.api_key) == (server.url, "other", 3, None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sync", [False, True])
async def test_the_model_plays_the_same_scripts(sync, stream):
    model = ScriptedModel({"lead": [Reply("Looking it up for you now.", [call("look", key="k" * 40)], reasoning="Hm")]})
    bound, messages = model.bind_tools(TOOLS), [SystemMessage("You are lead."), HumanMessage("Hello")]
    reply = bound.invoke(messages, stream=stream) if sync else await bound.ainvoke(messages, stream=stream)
    model.assert_done()
    [request] = model.requests
    assert (request.tools, request.last) == (["look"], "Hello")
    assert (reply.text, reply.additional_kwargs["reasoning_content"]) == ("Looking it up for you now.", "Hm")
    assert [(each["name"], each["args"]) for each in reply.tool_calls] == [("look", {"key": "k" * 40})]
    assert reply.usage_metadata["output_tokens"] == request.completion_tokens > 0


def test_the_model_fails_as_scripted_and_is_strict():
    model = ScriptedModel([Call("look", "{broken"), Fault(503)])
    assert model.invoke("Hello").invalid_tool_calls[0]["args"] == "{broken"
    with pytest.raises(ProviderError, match="503"):
        model.invoke("Hello")
    with pytest.raises(ScriptError, match="no step left"):
        model.invoke("Hello")
