"""Stored responses, and what keeps one key's work from another's."""

import json
import tracemalloc
from dataclasses import replace

import openai
import pytest

from flashover.server.app import Api
from flashover.server.store import Store
from tests.launch.running import eventually
from tests.server.scripted import ARGUMENTS, CALLS, SCHEMA

TOOLS = [{"type": "function", "name": "forecast", "parameters": SCHEMA}]


@pytest.fixture
def api(status):
    return Api(["toy", "alias"], ["none", "other"], status, store_memory=200_000)


def results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": call.call_id, "output": "Wet."} for call in calls]


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_or_references_give_the_prompt_that_the_whole_history_does(client, script, stream):
    script.text, question = CALLS, {"role": "user", "content": "Rain?"}
    first = client.responses.create(model="toy", input="Rain?", tools=TOOLS, instructions="Gone.", stream=stream)
    first = list(first)[-1].response if stream else first
    assert [json.loads(item.arguments) for item in first.output[1:]] == ARGUMENTS
    assert client.responses.retrieve(first.id) == first and first.completed_at >= first.created_at

    def prompt(given, **more):
        client.responses.create(model="alias", input=[*given, *results(first)], tools=TOOLS, **more)
        return script.prompt

    whole = prompt([question, *(item.to_dict() for item in first.output)], store=False)
    assert "Two cities." in whole and "Gone." not in whole
    assert prompt([], previous_response_id=first.id) == whole
    assert prompt([question, *({"type": "item_reference", "id": item.id} for item in first.output)]) == whole
    bare = {"type": "reasoning", "id": first.output[0].id, "summary": []}
    assert prompt([question, bare, *({"id": item.id} for item in first.output[1:])]) == whole


def test_a_response_outlives_the_one_that_it_continued_and_lists_its_input(client, script):
    script.text = "Hm.</think>Yes."
    first = client.responses.create(model="toy", input="One")
    second = client.responses.create(model="toy", input="Two", previous_response_id=first.id)
    client.responses.delete(first.id)
    for use in client.responses.retrieve, client.responses.delete, client.responses.input_items.list:
        with pytest.raises(openai.NotFoundError):
            use(first.id)
    client.responses.create(model="toy", input="Three", previous_response_id=second.id)
    assert script.prompt.index("One") < script.prompt.index("Two") < script.prompt.index("Three")
    listed = client.responses.input_items.list(second.id, limit=3)
    assert [item.content[0].text for item in listed] == ["Two", "Yes.", "Hm.", "One"]


def test_what_is_not_stored_or_is_another_key_s_is_not_found(client, script):
    script.text = "Yes."
    unstored = client.responses.create(model="toy", input="a", store=False)
    others = client.with_options(api_key="other").responses.create(model="toy", input="a")
    for response in unstored, others:
        with pytest.raises(openai.BadRequestError, match="Previous response with id"):
            client.responses.create(model="toy", input="b", previous_response_id=response.id)
        with pytest.raises(openai.NotFoundError, match="Item with id"):
            client.responses.create(model="toy", input=[{"type": "item_reference", "id": response.output[0].id}])
        for use in client.responses.retrieve, client.responses.delete:
            with pytest.raises(openai.NotFoundError):
                use(response.id)


def test_keys_share_no_cached_prefix_whatever_salt_they_send(client, script):
    def salt(key, own=""):
        client.with_options(api_key=key).completions.create(model="toy", prompt="a", extra_body={"cache_salt": own})
        return script.request.salt

    first = salt("none")
    assert first == salt("none") and len({first, salt("other"), salt("other", first), salt("none", "x")}) == 4
    assert [model.id for model in client.models.list()] == ["toy", "alias"]


def test_one_key_cannot_push_out_another_s_responses(client, script):
    other, padding = client.with_options(api_key="other"), {"metadata": {"note": "x" * 30_000}}
    kept = other.responses.create(model="toy", input="a")
    names = [client.responses.create(model="toy", input="a", **padding).id for _ in range(8)]
    assert other.responses.retrieve(kept.id) and client.responses.retrieve(names[-1])
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(names[0])
    assert client.responses.create(model="toy", input="a", metadata={"note": "x" * 100_000}).store is False
    assert client.responses.retrieve(names[-1])


def test_a_stream_that_its_client_stops_keeps_what_was_sent(client, script):
    script.text, script.finish = "Hm.</think>Half", None
    with client.responses.create(model="toy", input="a", stream=True) as events:
        name = next(events).response.id
        next(event for event in events if event.type == "response.output_text.delta")

    def stored():
        try:
            return client.responses.retrieve(name)
        except openai.NotFoundError:
            return None

    response = eventually(stored)
    assert (response.status, [item.status for item in response.output]) == ("cancelled", ["completed", "incomplete"])


def test_the_store_s_memory_is_what_it_counts_and_a_conversation_is_kept_once():
    def turn(store, given):
        response = {"id": store.new_id("resp_"), "output": [{"id": store.new_id("msg_"), "text": "a" * 50}]}
        assert store.put(response, given)
        return response["id"]

    tracemalloc.start()
    store = Store(200_000, "mark")
    for number in range(2000):
        turn(store, [b"%d" % number])
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < 200_000

    store, names = Store(1 << 20, "mark"), []
    for _ in range(30):
        names.append(turn(store, [b"x" * 500_000, *(store.get(names[-1]).items[1:] if names else ())]))
    assert all(map(store.delete, names)) and (store.size, store._shared, store._named) == (0, {}, {})


def test_a_compaction_keeps_the_user_s_words_and_a_summary_that_a_later_turn_reads(client, script):
    script.text = "It was wet."
    history = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "A long tale."}]
    compacted = client.responses.with_raw_response.compact(model="toy", input=history).http_response.json()
    assert "A long tale." in script.prompt and [item["type"] for item in compacted["output"]] == [
        "message",
        "compaction",
    ]
    client.responses.create(model="toy", input=compacted["output"])
    assert "Rain?" in script.prompt and "It was wet." in script.prompt and "tale" not in script.prompt
    script.finish = "length"
    with pytest.raises(openai.InternalServerError, match="did not finish a summary"):
        client.responses.compact(model="toy", input=history)


@pytest.mark.parametrize(
    "path, fields, thinks",
    [
        ("chat/completions", {}, False),
        ("chat/completions", {"reasoning_effort": "low"}, True),
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ("messages", {"thinking": {"type": "adaptive"}}, True),
    ],
)
def test_a_request_wins_over_the_server_s_template_variables(api, http, script, path, fields, thinks):
    api.open(replace(script.frontend(), variables={"enable_thinking": False}))
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 5} | fields
    assert http.post(f"/v1/{path}", json=body, headers={"x-api-key": "none"}).status_code == 200
    assert script.prompt.endswith("<think>\n") == thinks
