"""No request gets a 500. The routes are the real ones, and the scheduler behind them is scripted."""

import json

import httpx
import pytest
import schemathesis
from hypothesis import given
from schemathesis.checks import not_a_server_error

from flashover.server.app import Api
from flashover.server.status import Status
from tests.fuzz.mutations import mutated
from tests.server.scripted import CALLS, Script, listening

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "$defs": {"Days": {"type": "integer", "minimum": 0}},
    "properties": {
        "city": {"anyOf": [{"type": ["string", "null"], "pattern": "^a", "maxLength": 9}, {"enum": ["b", 1]}]},
        "days": {"$ref": "#/$defs/Days"},
    },
    "required": ["city"],
}
TEXT = {"type": "text", "text": "Rain?"}
FUNCTION = {"name": "forecast", "description": "Looks.", "parameters": SCHEMA, "strict": True}
SHARED = {"model": "toy", "stream": True, "temperature": 0.5, "seed": 1, "cache_salt": "s"}
CHAT = {
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
        {"role": "tool", "content": [TEXT, {"type": "image_url"}]},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"enable_thinking": True},
    "continue_final_message": False,
}
ALLOWED = {"mode": "required", "tools": [{"type": "function", "function": {"name": "forecast"}}]}
BODIES = {
    "/v1/chat/completions": SHARED
    | CHAT
    | {"tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED}, "logprobs": True, "stop": ["z"], "n": 2}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "logit_bias": {"5": 1}},
    "/v1/completions": SHARED
    | {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 1, "max_tokens": 5, "stop_token_ids": [7]}
    | {"structured_outputs": {"choice": ["a", "b"], "regex": None}, "stream_options": {"include_usage": True}},
    "/v1/responses": SHARED
    | {"instructions": "Be brief.", "reasoning": {"effort": "low"}, "include": ["reasoning.encrypted_content"]}
    | {"tool_choice": {"type": "function", "name": "forecast"}, "text": {"format": {"type": "json_object"}}}
    | {
        "tools": [
            {"type": "function", **FUNCTION},
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "custom", "name": "c", "format": {"definition": ""}}],
            },
        ],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
            {"type": "reasoning", "summary": [TEXT], "encrypted_content": "flashover-1:SG0u"},
            {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
        ],
    },
    "/v1/messages": SHARED
    | {"max_tokens": 99, "system": [TEXT], "stop_sequences": ["z"], "tool_choice": {"type": "tool", "name": "forecast"}}
    | {"thinking": {"type": "enabled", "budget_tokens": 1024}, "tools": [{"name": "forecast", "input_schema": SCHEMA}]}
    | {
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
        "messages": [
            {"role": "user", "content": "Rain?"},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "f", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": [TEXT, {"type": "image"}]}]},
        ],
    },
    "/tokenize": CHAT | {"prompt": None, "return_token_strs": True},
}


@pytest.fixture(scope="module")
def url():
    status, script = Status(), Script()
    api, script.text, script.burst = Api(["toy"], status=status), CALLS, 1000
    api.open(script.frontend())
    status.finish(warm=False)
    status.watched = float("inf")  # no launcher is here to keep it fresh
    with listening(api) as url:
        yield url


def test_schemathesis_finds_no_500_from_the_server_s_own_document(url, effort):
    operations = [result.ok() for result in schemathesis.openapi.from_url(f"{url}/openapi.json").get_all_operations()]
    assert {operation.path for operation in operations} > {*BODIES, "/detokenize", "/v1/messages/count_tokens"}
    for operation in operations:
        for mode in (
            schemathesis.GenerationMode if operation.method == "post" else [schemathesis.GenerationMode.POSITIVE]
        ):

            @effort(12)
            @given(operation.as_strategy(generation_mode=mode))
            def call(case):
                case.call_and_validate(checks=[not_a_server_error], timeout=120)

            call()


@pytest.mark.parametrize("path", BODIES)
def test_a_damaged_body_gets_an_answer_or_a_refusal(url, effort, caplog, path):
    with httpx.Client(base_url=url, headers={"Content-Type": "application/json"}, timeout=120) as http:
        assert http.post(path, json=BODIES[path]).status_code == 200

        @effort(150)
        @given(mutated(BODIES[path]))
        def post(body):
            response = http.post(path, content=json.dumps(body))
            unfit = "does not fit its schema" in response.text  # the script's answer obeys no masks
            assert response.status_code in (200, 400, 404) or unfit, caplog.text
            assert response.is_success or response.json()["error"]["message"]

        post()
    assert "A request failed" not in caplog.text
