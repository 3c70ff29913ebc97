import pytest
from langchain_core.messages import AIMessage
from teams import NEVER, PLANNED, THREAD, execution_id, hand, mark, results, running

from plangate import PlangateError, ProviderError, StorageError
from plangate.testing import Call, Fault, Reply, call

LOOKUP = call("lookup", key="k")
STUMBLES = [
    Call("lookup", '{"key": "BROKEN'),
    Call("lookup", '["BROKEN"]'),
    Reply(calls=[call("lookup", key="BROKEN")], finish_reason="length"),
    "",
    " \n",
    '<tool_call>{"name": "lookup", "arguments": {"key": "BROKEN"}}</tool_call>',
]


@pytest.mark.parametrize("stumble", STUMBLES)
def test_a_broken_reply_is_asked_for_again_a_bounded_number_of_times(stumble, saver):
    with running([stumble, "Fine.", *[stumble] * 4, "Fine."], saver=saver) as run:
        assert run.ask()["messages"][-1].text == "Fine."
        state = run.ask()
        assert run.ask()["messages"][-1].text == "Fine."
    assert (mark(state["messages"][-1]), state["validation"].approved) == ("partial", False)
    assert b"BROKEN" not in run.server.requests[-1].raw


def test_markup_in_a_code_block_is_an_answer():
    with running(["Qwen writes `<tool_call>`."]) as run:
        assert mark(run.ask()["messages"][-1]) is None


def test_a_cut_text_is_continued():
    with running([Reply("One, ", finish_reason="length"), Reply("two, ", finish_reason="length"), "three."]) as run:
        assert [each.text for each in run.ask()["messages"] if not mark(each)] == ["Question?", "One, two, three."]


def test_missing_and_repeated_ids_are_made_distinct(saver):
    calls = [Call("lookup", f'{{"key": "{n}"}}', id) for n, id in enumerate(["", "", "same", "same"])]
    with running([calls, "Done."] * 2, saver=saver) as run:
        run.ask()
        assert results(run.ask()) == [f"value of {n}" for n in range(4)] * 2


def test_an_unknown_tool_gets_the_real_names_and_leaves_a_history_that_providers_take():
    with running([call("look up!"), "Done."]) as run:
        assert "lookup, query_sub_agent" in results(run.ask())[0]
    assert run.of("lead")[1].messages[2]["tool_calls"][0]["function"]["name"] == "look_up_"


def test_polling_is_warned_of_and_then_stopped():
    def lead(request):
        return call("query_sub_agent", execution_id=execution_id(request)) if request.turn else [PLANNED, hand()]

    with running({"lead": lead, "a": lambda _: NEVER}) as run:
        state = run.ask()
    assert any("You are repeating" in each.last for each in run.of("lead"))
    assert "repeating" in state["validation"].feedback and '"stopped"' in state["messages"][-1].text


def test_a_refused_handover_is_not_repeated_for_ever():
    with running(hand()) as run:
        assert run.ask()["unplanned_handovers"] == 7


@pytest.mark.parametrize(
    "fault",
    [
        *map(Fault, (408, 429, 500, 503, "reset", "stall", "empty")),
        *(
            Fault(kind, partial=half)
            for kind in ("stall", "drop", "unfinished", "error")
            for half in ("HALF " * 9, call("lookup", key="HALF" * 9))
        ),
        Reply("HALF", finish_reason="insufficient_system_resource"),
        Fault(502, body="<html>Bad gateway</html>"),
    ],
)
def test_passing_faults_are_retried_in_one_layer_and_leave_nothing(fault, saver):
    with running([fault, fault, fault, "Fine."], saver=saver, max_retries=1, timeout=0.3) as run:
        with pytest.raises(ProviderError, match=run.server.url):
            run.ask()
        assert len(run.server.requests) == 2
        assert [each.text for each in run.graph.invoke(None, THREAD)["messages"]] == ["Question?", "Fine."]


def test_retry_after_is_honoured_unless_it_is_too_long():
    with (
        running([Fault(429, retry_after=0.2), Fault(429, retry_after=3600)]) as run,
        pytest.raises(ProviderError, match="3600 s"),
    ):
        run.ask()
    assert run.server.requests[1].started - run.server.requests[0].started >= 0.2


@pytest.mark.parametrize(("status", "setting"), [(400, "MODEL"), (401, "API_KEY"), (402, "API_KEY"), (404, "BASE_URL")])
def test_a_refusal_is_not_retried_and_names_the_setting(status, setting, saver):
    with running([LOOKUP, Fault(status), "Fine."], saver=saver) as run:
        with pytest.raises(ProviderError, match=f"(?s){run.server.url}.*PLANGATE_{setting}"):
            run.ask()
        assert run.ask("Again?")["messages"][-1].text == "Fine."


def test_there_is_one_system_message_whatever_the_caller_sends():
    with running(["Oui."]) as run:
        run.graph.invoke({"messages": [("system", "Speak French."), ("user", "Well?")]})
    assert [each["role"] for each in run.of("lead")[0].messages] == ["system", "user", "user"]


def test_a_history_from_the_caller_is_mended():
    dangling = AIMessage("", tool_calls=[{"name": "lookup", "args": {}, "id": "c1"}])
    with running(["Fine."]) as run:
        state = run.graph.invoke({"messages": [("user", "One."), dangling, ("user", "Two.")]})
    assert "unknown" in results(state)[0]


def test_usage_counts_once_and_absent_is_not_zero():
    with running([Reply(calls=[LOOKUP], usage="cumulative"), Reply("Done.", usage="absent")]) as run:
        usage = run.ask()["usage"]
    first = run.server.requests[0]
    assert (usage["input_tokens"], usage["output_tokens"]) == (first.prompt_tokens, first.completion_tokens)
    assert (usage["model_calls"], usage["unreported_calls"]) == (2, 1)


def test_a_lone_surrogate_from_the_model_or_the_user_is_stored(saver):
    with running([Call("lookup", r'{"key": "\ud800"}'), "Fine."], saver=saver) as run:
        assert run.ask("Odd \ud800?")["messages"][0].text == "Odd \ufffd?"


@pytest.mark.parametrize("saver", ["sqlite"], indirect=True)
def test_a_full_disk_is_a_clear_error_and_the_thread_goes_on_later(saver):
    with running(lambda request: "Long. " * 20_000 if request.turn else "Short.", saver=saver) as run:
        run.ask()
        saver.conn.execute(f"PRAGMA max_page_count = {saver.conn.execute('PRAGMA page_count').fetchone()[0] + 8}")
        with pytest.raises(StorageError, match="full"):
            run.ask()
        saver.conn.execute("PRAGMA max_page_count = 100000")
        assert [each.text[:5] for each in run.graph.invoke(None, THREAD)["messages"]] == [
            "Quest",
            "Short",
            "Quest",
            "Long.",
        ]


def test_a_home_that_cannot_be_written_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PlangateError, match="file"), running("Fine.", home=tmp_path / "file/home") as run:
        run.ask()
