"""No test here contacts a provider: requests go to loopback, and hosted endpoints are only built."""

import socket
import traceback
from pathlib import Path

import pytest
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_openai import ChatOpenAI
from teams import THREAD, hand, plan, running, step, team, user

from plangate import InputError, ProviderError, Run, Settings, build_graph
from plangate.models.catalog import Models
from plangate.testing import Fault, Reply, ScriptedModel, ScriptedServer, call, verdict

KEY = "sk-test-0123456789abcdef"
OFF, LOW = {"reasoning_effort": "none"}, {"reasoning_effort": "low"}


def extras(request):
    return {
        key: value
        for key, value in request.body.items()
        if key not in ("model", "messages", "tools", "stream", "stream_options")
    }


@pytest.mark.parametrize(
    ("provider", "agent", "critic", "pin", "header"),
    [
        ("deepseek", {"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}} | LOW, None, None),
        ("openai", OFF, LOW, "prompt_cache_key", None),
        ("openrouter", {"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "low"}}, "session_id", None),
        ("fireworks", OFF, LOW, "prompt_cache_key", "x-session-affinity"),
        ("digitalocean", OFF, LOW, None, None),
        ("ollama", OFF, LOW, None, None),
        ("vllm", OFF, LOW, None, None),
        ("sglang", OFF, LOW, None, "x-smg-routing-key"),
        (
            "llamacpp",
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"chat_template_kwargs": {"enable_thinking": True} | LOW},
            None,
            None,
        ),
    ],
)
def test_each_provider_is_spoken_to_in_its_own_way(provider, agent, critic, pin, header):
    with running(
        {"lead": ["Six."], "critic": [verdict()]}, model=f"{provider}:m:8b", validation=True, max_output_tokens=99
    ) as run:
        run.ask()
    common = {"max_completion_tokens" if provider == "openai" else "max_tokens": 99} | ({pin: "t1"} if pin else {})
    assert [extras(each) for each in run.server.requests] == [agent | common, critic | common]
    assert all(
        (each.model, each.headers[header or "X-Model-Affinity"]) == ("m:8b", "t1") for each in run.server.requests
    )


def test_a_server_that_refuses_unknown_fields_is_served_without_them():
    server = {"known_fields": {"tools", "stream"}}
    with running({"lead": ["Six."] * 2, "critic": verdict()}, server=server, validation=True) as run:
        assert run.ask()["validation"].approved
        refused = len(run.server.refused)
        run.ask()
    assert len(run.server.refused) == refused


def test_reasoning_is_streamed_stored_and_sent_back(saver):
    script = {"lead": [Reply(calls=[call("lookup", key="k")], reasoning="Hmm."), "Six.", "Seven."]}
    script["critic"] = ["Prose.", verdict(), verdict()]
    with running(
        script, saver=saver, server={"needs_reasoning": True}, model="deepseek-flash", thinking=True, validation=True
    ) as run:
        chunks = [
            chunk
            for chunk, _ in run.graph.stream(user(), THREAD, stream_mode="messages")
            if isinstance(chunk.content, str) and chunk.type != "tool"
        ]
        run.restart()
        assert run.ask()["validation"].approved
    assert "".join(each.text for each in chunks) == "Six."
    assert "".join(each.additional_kwargs.get("reasoning_content", "") for each in chunks).startswith("Hmm.")
    assert run.of("lead")[2].messages[2]["reasoning_content"] == "Hmm."


@pytest.mark.parametrize(
    "cached",
    [{"prompt_cache_hit_tokens": 7}, {"cache_read_input_tokens": 7}, {"prompt_tokens_details": {"cached_tokens": 7}}],
)
def test_cached_tokens_under_each_name(cached):
    with running([Reply("Six.", usage={"prompt_tokens": 9, "completion_tokens": 1} | cached)]) as run:
        assert run.ask()["usage"]["cached_tokens"] == 7


@pytest.mark.parametrize(
    "error",
    [
        {"message": "This model's maximum context length is 8 tokens."},
        {"message": "Too much.", "code": "context_length_exceeded"},
        {"message": "The input is longer than the model's context length."},
        {"message": "Too much.", "type": "exceed_context_size_error"},
        {"message": "Too much.", "metadata": {"error_type": "context_length_exceeded"}},
        {"message": "prompt too long"},
    ],
)
def test_each_wording_of_an_overflow_leads_to_a_summary(error):
    script = {"lead": [Fault(400, body={"error": error}), "Fine."], "summariser": ["Short."]}
    with running(script) as run:
        run.graph.invoke({"messages": [("user", "One."), ("ai", "Words. " * 900), ("user", "Two.")]})
    assert b"Words." not in run.of("lead")[1].raw


def test_tiers_choose_the_model_unless_the_agent_has_its_own():
    steps = plan(
        step("1", preferred_tier=3), step("2", depends_on=["1"]), step("3", "b", depends_on=["2"], preferred_tier=3)
    )
    script = {"lead": [steps, hand(tier=2), "Waiting.", "Done."], "*": "Report."}
    with running(script, team(b={"model": "own"}), tiers={2: "mid", 3: "small"}) as run:
        run.ask()
    assert [each.model for each in run.of("a") + run.of("b")] == ["small", "scripted", "mid", "own"]


def test_any_langchain_model_drives_an_agent():
    own = ScriptedModel([plan(step("1")), "Done."])
    with ScriptedServer([call("lookup", key="k"), "A."]) as other:
        members = team(lead={"model": own}, a={"model": ChatOpenAI(model="theirs", base_url=other.url, api_key="none")})
        with running({"critic": [verdict()]}, members, validation=True, critic_model="judge") as run:
            state = run.ask()
    own.assert_done()
    assert (state["validation"].approved, state["usage"]["model_calls"]) == (True, 5)
    assert [each.headers["X-Model-Affinity"] for each in other.requests] == ["t1", "t1"]


@pytest.mark.parametrize(
    ("settings", "name", "url", "key"),
    [
        ({}, "deepseek-flash", "https://api.deepseek.com", "deep"),
        ({"model": "openai:m"}, "m2", "https://api.openai.com/v1", "open"),
        ({"base_url": "https://api.openai.com/v1/", "model": "m"}, "m", "https://api.openai.com/v1", "open"),
        ({"base_url": "http://127.0.0.1:1/v1"}, "deepseek-flash", "http://127.0.0.1:1/v1", "none"),
        ({"base_url": "http://127.0.0.1:1/v1", "model": "openai:m"}, "openai:m", "http://127.0.0.1:1/v1", "none"),
        ({"api_key": "mine"}, "openai:m", "https://api.openai.com/v1", "open"),
        ({"api_key": "mine"}, "ollama:qwen3:8b", "http://localhost:11434/v1", "none"),
        ({"api_key": "mine"}, "qwen3:8b", "https://api.deepseek.com", "mine"),
    ],
)
def test_a_key_is_meant_for_its_own_host_alone(monkeypatch, settings, name, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", "open")
    Path(".env").write_bytes(b"\xef\xbb\xbfDEEPSEEK_API_KEY=deep\r\n")
    client = Models(Settings(**settings))[name].root_async_client
    assert (str(client.base_url).rstrip("/"), client.api_key) == (url, key)


def test_a_missing_key_names_the_other_provider_that_has_one(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    first, second = Models(Settings())["deepseek-flash"].missing_key.splitlines()
    assert "DEEPSEEK_API_KEY" in first and "--model openai:" in second


def test_openais_own_variables_reach_no_other_host(monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY":
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}")
    with running(["Six."]) as run:
        run.ask()
    assert KEY not in str(run.server.requests[0].headers)


def test_a_key_that_no_header_can_hold_is_refused():
    with pytest.raises(InputError, match="PLANGATE_API_KEY"):
        build_graph(team(), Settings(base_url="http://127.0.0.1:1", api_key="“quoted”"))


def test_with_no_server_the_error_says_what_to_set():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        settings = Settings(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1", retry_delay=0)
        with pytest.raises(ProviderError, match=r"^Could not reach .*\n.*PLANGATE_BASE_URL"):
            build_graph(team(), settings).invoke(user())


@pytest.mark.parametrize("saver", ["sqlite"], indirect=True)
@pytest.mark.parametrize("where", ["api_key", "base_url"])
def test_no_key_reaches_a_checkpoint_the_record_an_error_or_a_trace(saver, where):
    def leak(raising: bool):
        if raising:
            raise ValueError(KEY)
        return KEY

    script = {
        "lead": [
            [call("leak", raising=True), call("leak", raising=False), plan(step("1"))],
            Fault(401, f"Bad key {KEY}"),
        ]
    }
    traces = RunCollectorCallbackHandler()
    with running(script | {"a": [Fault(400, f"Echo {KEY}")]}, team(leak), saver) as run:
        run.restart(**{where: KEY if where == "api_key" else run.server.url.replace("//", f"//me:{KEY}@")})
        with pytest.raises(ProviderError) as raised:
            run.graph.invoke(user(), THREAD | {"callbacks": [traces]})

    def spans(runs):
        return [vars(each) | {"child_runs": spans(each.child_runs)} for each in runs]

    assert "Bad key [key]" in str(spans(traces.traced_runs))
    assert KEY not in str(spans(traces.traced_runs))
    assert KEY not in "".join(traceback.format_exception(raised.value))
    assert KEY not in str(Run.open().to_dict())
    assert not [each for each in Path().rglob("*") if each.is_file() and KEY.encode() in each.read_bytes()]


def test_a_server_that_cannot_stream_may_answer_with_one_json_body():
    def whole(**message):
        choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
        return Fault(200, body={"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 1}})

    calls = [{"id": key, "function": {"name": "lookup", "arguments": f'{{"key": "{key}"}}'}} for key in "ab"]
    with running([whole(content=None, tool_calls=calls), whole(content="Done.")]) as run:
        state = run.ask()
    assert [each.text for each in state["messages"][2:]] == ["value of a", "value of b", "Done."]
    assert state["usage"]["input_tokens"] == 14
