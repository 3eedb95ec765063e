"""Outputs as the items and events of the Responses API. A response is stored before its last event is sent."""

import itertools
import json
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from flashover.frontend.choice import Choice
from flashover.frontend.output import Output
from flashover.server.protocols.base import CallPart, Encoder, Json, in_order, new_id
from flashover.server.protocols.recall import as_listed
from flashover.server.protocols.responses import CompactBody, ResponsesBody, pack
from flashover.server.store import HEADER, Store
from flashover.spec.errors import EngineError

_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}  # the field that each kind's value is in
_FREE_TEXT = '{"input": "'  # how the arguments of a custom tool start


class ResponsesEncoder(Encoder):
    def __init__(
        self, choices: list[Choice], model: str, body: ResponsesBody, store: Store, given: list[bytes]
    ) -> None:
        """`given` is the input, as it is to be stored."""
        super().__init__(choices)
        self._store, self._given, self.headers = store, given, {HEADER: store.mark}
        self._tools, self._packs = body.callable_tools, "reasoning.encrypted_content" in (body.include or ())
        # OpenAI and Open Responses name the events of raw thinking differently, and agree on those of a summary.
        self._as_summary = body.reasoning is None or body.reasoning.get("summary") not in (None, "none")
        self._numbers, self._started = itertools.count(), False
        self._items: list[Json] = []
        self._pieces: list[str] = []  # of the last item, while it is being written
        sampling = choices[0].request.sampling
        self._response: Json = {
            "id": store.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "background": False,
            "frequency_penalty": sampling.frequency_penalty,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "max_tool_calls": body.max_tool_calls,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "presence_penalty": sampling.presence_penalty,
            "previous_response_id": body.previous_response_id,
            "prompt_cache_key": body.prompt_cache_key,
            "reasoning": {"effort": None, "summary": None} | (body.reasoning or {}),
            "safety_identifier": body.safety_identifier,
            "service_tier": "default",
            "store": body.store is not False and store.capacity > 0,
            "temperature": sampling.temperature,
            "top_logprobs": 0,
            "top_p": sampling.top_p,
            "text": (body.text or {}) | {"format": (body.text or {}).get("format") or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": list(map(_in_full, body.tools or ())),
            "truncation": "disabled",
        }

    def whole(self, outputs: list[Output]) -> Json:
        deque(self.events(outputs[0]), 0)
        return self._response

    def events(self, output: Output) -> Iterator[Json]:
        if not self._started:
            yield from self.waiting()
        if output.reasoning:
            yield from self._write("reasoning", output.reasoning)
        for part in in_order(output):
            yield from self._write("message", part) if isinstance(part, str) else self._call(part)
        if output.finish_reason == "length":
            yield from self._close("incomplete")
            yield self._finish("incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif output.finish_reason:
            yield from self._close()
            yield self._finish("completed", completed_at=int(time.time()))

    def waiting(self) -> Iterator[Json]:
        """An event, since Codex does not take a comment for a sign of life."""
        if not self._started:
            self._started = True
            yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def failure(self, error: Json) -> Iterator[Json]:
        yield from self.waiting()
        deque(self._close("incomplete"), 0)
        yield self._finish("failed", error={"code": "server_error", "message": error["error"]["message"]})

    def close(self) -> None:
        """A client that stops a stream may go on to refer to the items that it has seen."""
        if self._response["status"] == "in_progress" and self._items:
            deque(self._close("incomplete"), 0)
            self._finish("cancelled")

    def _finish(self, status: str, **fields: Any) -> Json:
        response = self._response
        response |= {"status": status, "usage": _usage(self.choices[0]), **fields}
        response["store"] = response["store"] and self._store.put(response, self._given)
        return self._event(status, response=response)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _within(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _begin(self, prefix: str, item: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append({"id": self._store.new_id(prefix), "status": "in_progress"} | item)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end(self) -> Json:
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        thinking = kind == "reasoning"
        if not self._pieces or self._items[-1]["type"] != kind:
            own: Json = {"summary": []} if thinking else {"role": "assistant"}
            yield from self._begin("rs_" if thinking else "msg_", {"type": kind, "content": [], **own})
            yield self._about_part(thinking, "added", "")
        self._pieces.append(text)
        yield self._about_text(thinking, "delta", delta=text)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if not self._pieces:
            return
        item, text, self._pieces = self._items[-1], "".join(self._pieces), []
        item["status"] = status
        if field := _CALLS.get(item["type"]):
            item[field] = text
            if status == "completed":
                yield self._within(f"{item['type']}_{field}.done", name=item["name"], **{field: text})
            if status == "completed" or field == "arguments":  # free text that is cut would look whole, and be run
                yield self._end()
            return
        thinking = item["type"] == "reasoning"
        item["content"] = [_part(thinking, text)]
        if thinking and self._as_summary:
            item["summary"] = [_summary(text)]
        if thinking and self._packs:
            item["encrypted_content"] = pack(text)
        yield self._about_text(thinking, "done", text=text)
        yield self._about_part(thinking, "done", text)
        yield self._end()

    def _about_part(self, thinking: bool, stage: str, text: str) -> Json:
        if thinking and self._as_summary:
            return self._within(f"reasoning_summary_part.{stage}", summary_index=0, part=_summary(text))
        return self._within(f"content_part.{stage}", content_index=0, part=_part(thinking, text))

    def _about_text(self, thinking: bool, stage: str, **fields: str) -> Json:
        if thinking and self._as_summary:
            return self._within(f"reasoning_summary_text.{stage}", summary_index=0, **fields)
        if thinking:
            return self._within(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._within(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _call(self, part: CallPart) -> Iterator[Json]:
        tool = self._tools.get(part.name, {"type": "function", "name": part.name})
        kind = "custom_tool_call" if tool["type"] == "custom" else "function_call"
        if part.first:
            item = {"type": kind, "call_id": new_id("call_"), "name": tool["name"], _CALLS[kind]: ""}
            yield from self._begin("fc_", item | ({"namespace": tool["namespace"]} if tool.get("namespace") else {}))
        if kind == "function_call":
            piece = part.json
        elif part.whole:
            piece = str(part.whole.arguments.get("input", ""))[sum(map(len, self._pieces)) :]
        else:
            piece = json.loads(f'"{part.json.removeprefix(_FREE_TEXT) if part.first else part.json}"')
        self._pieces.append(piece)
        yield self._within(f"{kind}_{_CALLS[kind]}.delta", delta=piece)
        if part.whole:
            yield from self._close()


class CompactionEncoder(Encoder):
    """What the users said stays, and the model's summary stands for the rest."""

    def __init__(self, choices: list[Choice], body: CompactBody) -> None:
        super().__init__(choices)
        self._kept = [as_listed(item, new_id("msg_")) for item in body.items if item.get("role") == "user"]

    def whole(self, outputs: list[Output]) -> Json:
        if outputs[0].finish_reason == "length" or not outputs[0].text.strip():
            raise EngineError("The model did not finish a summary. Compact sooner, while the context has room for one.")
        summary = {"type": "compaction", "id": new_id("cmp_"), "encrypted_content": pack(outputs[0].text)}
        made = {"id": new_id("resp_"), "object": "response.compaction", "created_at": int(time.time())}
        return made | {"output": [*self._kept, summary], "usage": _usage(self.choices[0])}

    def events(self, output: Output) -> Iterator[Json]:
        raise NotImplementedError("A compaction is never streamed.")


def _in_full(tool: Json) -> Json:
    return {"description": None, "parameters": None, "strict": False} | tool if tool["type"] == "function" else tool


def _usage(choice: Choice) -> Json:
    prompt = len(choice.request.prompt)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": choice.cached, "cache_write_tokens": 0},
        "output_tokens": choice.generated,
        "output_tokens_details": {"reasoning_tokens": choice.thought},
        "total_tokens": prompt + choice.generated,
    }


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _part(thinking: bool, text: str) -> Json:
    if thinking:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
