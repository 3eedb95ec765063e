"""The bodies of OpenAI's two completion routes, and of vLLM's routes for tokens."""

import json
from typing import Any, ClassVar

from pydantic import Field

from flashover.server import limits
from flashover.server.bodies import Body, Chatting, Generating, Json, Unsupported, any_of, read_format
from flashover.server.conversation import Conversation
from flashover.server.params import SamplingParams
from flashover.spec.errors import InvalidRequest

COMPLETION_TOKENS = 16  # OpenAI's default for a plain completion

_CONSTRAINTS = ("json", "json_object", "regex", "choice")
_HELLO = [[{"role": "user", "content": "Hello!"}]]


class _Completing(Generating):
    unsupported: ClassVar[Unsupported] = {
        "guided_grammar": ((), "Use a JSON schema or a regular expression."),
        "allowed_token_ids": ((), "Use logit_bias."),
        "bad_words": (([],), "Use logit_bias."),
        "functions": (([],), "Use tools."),
        "function_call": (("none",), "Use tools."),
        "modalities": ((["text"],), "This server writes only text."),
        "audio": ((), "This server writes only text."),
        "web_search_options": ((), "Offer the search as a tool."),
        "suffix": (("",), "Put the suffix in the prompt, with the model's own markers."),
        "best_of": ((1,), "Use n, and choose among the answers."),
        "use_beam_search": ((False,), "Use n, and choose among the answers."),
        "min_tokens": ((0,), "For a fixed length, use ignore_eos with max_tokens."),
        "prompt_logprobs": ((), "Use /v1/completions with echo and logprobs."),
        "prompt_embeds": ((), "Send text or token ids."),
        "truncate_prompt_tokens": ((), "Shorten the prompt before sending it."),
        "include_stop_str_in_output": ((False,), "Leave it out."),
        "return_tokens_as_token_ids": ((False,), "Use return_token_ids."),
        "thinking_token_budget": ((), "Use reasoning_effort or max_tokens."),
        "include_reasoning": ((True,), 'Pass over the reasoning fields, or set reasoning_effort to "none".'),
        "chat_template": ((), "Restart the server with --chat-template."),
    }

    n: int | None = Field(None, ge=1, le=limits.CHOICES)
    stream_options: dict[str, bool | None] | None = None
    stop: Any = Field(None, description="A string, or a list of them.")
    stop_token_ids: list[int] | None = Field(None, max_length=limits.TOKEN_IDS)
    logit_bias: Json | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    echo: bool | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Any = None

    def _params(self, **own: Any) -> SamplingParams:
        shared = {name: getattr(self, name) for name in ("stop", "stop_token_ids", "logit_bias", "skip_special_tokens")}
        return super()._params(**shared, **self._constraint(), **own)

    def _constraint(self) -> Json:
        guided = {"json": self.guided_json, "regex": self.guided_regex, "choice": self.guided_choice}
        asked = [*guided.items(), *(self.structured_outputs or {}).items()]
        asked.append(("json", read_format(self.response_format, "response_format")))
        match [(kind, value) for kind, value in asked if value is not None and value is not False]:
            case []:
                return {}
            case [("json", str(text))]:
                try:
                    return {"json_schema": json.loads(text)}
                except (ValueError, RecursionError):
                    raise InvalidRequest("The JSON schema is not valid JSON. Send it as an object.") from None
            case [("json", schema)]:
                return {"json_schema": schema}
            case [("json_object", _)]:
                return {"json_schema": {"type": "object"}}
            case [("regex", pattern)]:
                return {"regex": pattern}
            case [("choice", choices)]:
                return {"regex": any_of(choices)}
        raise InvalidRequest(
            f"Constrain the output in one way: by response_format, or one of {', '.join(_CONSTRAINTS)} in "
            "structured_outputs."
        )


class CompletionBody(_Completing):
    prompt: Any = Field(description="Text, token ids, or a list of either.", examples=["Once"])
    max_tokens: int | None = None
    logprobs: int | None = None

    def params(self) -> SamplingParams:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("max_tokens is 0, which needs echo. Ask for at least one token, or set echo.")
        return self._params(max_tokens=self.max_tokens, logprobs=self.logprobs)


class _Messages(Chatting):
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def _conversation(self, messages: list[Any]) -> Conversation:
        variables, continued = self._variables(self.reasoning_effort), bool(self.continue_final_message)
        if self.add_generation_prompt is False and not continued:
            variables["add_generation_prompt"] = False
        parallel = self.parallel_tool_calls is not False
        return Conversation(messages, self.tools, self.tool_choice, parallel, variables, continued)


class ChatBody(_Completing, _Messages):
    messages: list[Any] = Field(examples=_HELLO)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=limits.LOGPROBS)

    def conversation(self) -> Conversation:
        return self._conversation(self.messages)

    def params(self) -> SamplingParams:
        if self.echo:
            raise InvalidRequest("This server does not support echo in a chat. Use /v1/completions.")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs. Set logprobs to true.")
        alternatives = (self.top_logprobs or 0) if self.logprobs else None
        return self._params(max_tokens=self.max_completion_tokens or self.max_tokens, logprobs=alternatives)


class TokenizeBody(_Messages):
    prompt: str | None = None
    messages: list[Any] | None = Field(None, examples=_HELLO)
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def conversation(self) -> Conversation:
        if self.messages is None:
            raise InvalidRequest("Give either prompt or messages.")
        return self._conversation(self.messages)


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)
