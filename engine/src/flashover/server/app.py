"""The HTTP routes. Whatever takes time in proportion to a request is done on a worker thread."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from flashover.frontend import request_limits
from flashover.frontend.frontend import Frontend, is_batch
from flashover.frontend.generation import Generation
from flashover.frontend.params import SamplingParams
from flashover.frontend.tokenizer import Detokenizer
from flashover.server.errors import ApiError, speaks_anthropic
from flashover.server.lanes import Lane
from flashover.server.middleware import Gate, tenant_of
from flashover.server.page import page
from flashover.server.probes import Probes
from flashover.server.protocols import recall
from flashover.server.protocols.anthropic import CountBody, MessagesBody, MessagesEncoder
from flashover.server.protocols.base import Body, Encoder, Generating, Json
from flashover.server.protocols.openai import (
    COMPLETION_TOKENS,
    ChatBody,
    ChatEncoder,
    CompletionBody,
    CompletionEncoder,
    DetokenizeBody,
    TokenizeBody,
)
from flashover.server.protocols.response_events import CompactionEncoder, ResponsesEncoder
from flashover.server.protocols.responses import CompactBody, ResponsesBody
from flashover.server.status import Status
from flashover.server.store import Store
from flashover.server.streaming import GenerationResponse, unless_the_client_leaves
from flashover.spec.errors import InvalidRequest
from flashover.spec.settings import ServerSettings

B = TypeVar("B", bound=Body)
Prepared = tuple[Generation, Encoder]


class Api(Probes):
    """It answers from the start, with 503 until `open` gives it an engine."""

    def __init__(
        self,
        names: Sequence[str],
        keys: Sequence[str] = (),
        status: Status | None = None,
        max_waiting: int = ServerSettings.max_num_queued_seqs,
        store_memory: int = ServerSettings.response_store_memory,
    ) -> None:
        """Answers bear the first of the model's names. Each key has an equal part of the memory for responses."""
        super().__init__(status or Status())
        self._names, self._model = list(dict.fromkeys(names)), names[0]
        self._created, self._max_waiting = int(time.time()), max_waiting
        tenants, mark = set(map(tenant_of, keys)) or {""}, secrets.token_hex(4)
        self._stores = {tenant: Store(store_memory // len(tenants), mark) for tenant in tenants}
        self._frontend: Frontend | None = None
        # Large bodies have threads of their own, so that a small one never waits behind them.
        self._lanes = {False: Lane(8, "small-body"), True: Lane(2, "large-body")}
        app = self.app
        app.get("/", include_in_schema=False)(self.index)
        app.get("/status")(self.overview)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/", include_in_schema=False)(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        self._post("/v1/completions", CompletionBody, self.completions)
        self._post("/v1/chat/completions", ChatBody, self.chat_completions)
        self._post("/v1/responses", ResponsesBody, self.responses)
        self._post("/v1/responses/compact", CompactBody, self.compact)
        app.get("/v1/responses/{name}")(self.stored_response)
        app.delete("/v1/responses/{name}")(self.delete_response)
        app.get("/v1/responses/{name}/input_items")(self.input_items)
        self._post("/v1/messages", MessagesBody, self.messages)
        self._post("/v1/messages/count_tokens", CountBody, self.count_tokens)
        self._post("/tokenize", TokenizeBody, self.tokenize)
        self._post("/detokenize", DetokenizeBody, self.detokenize)
        app.get("/tokenizer_info")(self.tokenizer_info)
        app.add_middleware(Gate, keys=keys, status=self._status)

    def open(self, frontend: Frontend) -> None:
        self._metrics.watch(frontend)
        self._frontend = frontend

    async def index(self) -> Response:
        return page()

    async def overview(self) -> Json:
        """What the page at / shows."""
        status, frontend = self._status, self._frontend
        engine = frontend and msgspec.to_builtins({"load": frontend.client.load, "limits": frontend.limits})
        counts = {"generated_tokens": self._metrics.generated, "ple_fetches": msgspec.to_builtins(status.fetches)}
        counts["expert_use"] = msgspec.to_builtins(status.experts)
        boot = {"model": self._model, "phases": dict(status.phases), "plan": status.plan}
        return status.report() | boot | counts | (engine or {})

    async def models(self, request: Request) -> Json:
        data = [await self.model(request, name) for name in self._names]
        if speaks_anthropic(request.scope):
            return {"data": data, "has_more": False, "first_id": self._model, "last_id": self._names[-1]}
        return {"object": "list", "data": data}

    async def model(self, request: Request, name: str) -> Json:
        context = self._ready(name).limits.max_model_len
        if speaks_anthropic(request.scope):
            created = datetime.fromtimestamp(self._created, UTC).isoformat()
            own = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
            return {"id": name, **own, "max_input_tokens": context}
        own = {"object": "model", "owned_by": "flashover"}
        return {"id": name, **own, "created": self._created, "max_model_len": context}

    def completions(self, frontend: Frontend, body: CompletionBody) -> Prepared:
        if "max_tokens" not in body.model_fields_set:  # an explicit null lifts OpenAI's limit
            frontend = frontend.with_default_length(frontend.defaults.max_tokens or COMPLETION_TOKENS)
        prompts, n = body.prompt if is_batch(body.prompt) else [body.prompt], body.n or 1
        request_limits.check_count("With n, prompt", range(len(prompts) * n), request_limits.SEQUENCES)
        params, scored = body.params(), bool(body.echo) and body.logprobs is not None
        most = _most_tokens(params, scored)

        def tokenised() -> Iterator[list[int]]:
            """A batch past the limit is refused before the rest of it is read."""
            count = 0
            for prompt in prompts:
                tokens = frontend.tokens(prompt, params)
                _check_tokens(count := count + n * len(tokens), most)
                yield tokens

        generation = frontend.complete(tokenised(), [params] * len(prompts), n, score_prompt=scored)
        return generation, CompletionEncoder(generation.choices, self._model, body, frontend.tokenizer)

    def chat_completions(self, frontend: Frontend, body: ChatBody) -> Prepared:
        generation = frontend.chat(body.conversation(), params := body.params(), body.n or 1)
        _check_tokens(sum(len(choice.request.prompt) for choice in generation.choices), _most_tokens(params))
        return generation, ChatEncoder(generation.choices, self._model, body, frontend.tokenizer)

    def responses(self, frontend: Frontend, body: ResponsesBody) -> Prepared:
        given = body.recall(store := self._stores[frontend.tenant])
        generation = frontend.chat(body.conversation(), body.params())
        return generation, ResponsesEncoder(generation.choices, self._model, body, store, given)

    def compact(self, frontend: Frontend, body: CompactBody) -> Prepared:
        body.recall(self._stores[frontend.tenant])
        generation = frontend.chat(body.conversation(), body.params())
        return generation, CompactionEncoder(generation.choices, body)

    def stored_response(self, request: Request, name: str, stream: str = "false") -> Response:
        if stream.lower() != "false":
            raise InvalidRequest("A stored response cannot be streamed again. Leave stream out.")
        return _as_json(recall.retrieve(self._stores[request.scope["tenant"]], name))

    def delete_response(self, request: Request, name: str) -> Response:
        return _as_json(recall.delete(self._stores[request.scope["tenant"]], name))

    def input_items(
        self, request: Request, name: str, after: str | None = None, limit: str = "20", order: str = "desc"
    ) -> Response:
        return _as_json(recall.list_input(self._stores[request.scope["tenant"]], name, after, limit, order))

    def messages(self, frontend: Frontend, body: MessagesBody) -> Prepared:
        generation = frontend.chat(body.conversation(), body.params())
        return generation, MessagesEncoder(generation.choices, self._model)

    def count_tokens(self, frontend: Frontend, body: CountBody) -> Json:
        return {"input_tokens": len(frontend.prompt(body.conversation(), whole=True)[1])}

    def tokenize(self, frontend: Frontend, body: TokenizeBody) -> Json:
        if body.prompt is None:
            tokens = frontend.prompt(body.conversation(), whole=True)[1]
        else:
            tokens = frontend.encode(body.prompt, whole=True, add_special_tokens=body.add_special_tokens is not False)
        pieces = list(map(frontend.tokenizer.piece, tokens)) if body.return_token_strs else None
        context = frontend.limits.max_model_len
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces}

    def detokenize(self, frontend: Frontend, body: DetokenizeBody) -> Json:
        frontend.check_ids("tokens", body.tokens)
        reader = Detokenizer(frontend.tokenizer, skip_special_tokens=False)
        return {"prompt": "".join([reader.feed(token) for token in body.tokens]) + reader.flush()}

    async def tokenizer_info(self) -> Json:
        """lm-eval needs it to use this server's tokenizer. The template is left out, since it may hold a prompt."""
        return {"eos_token": None, **self._ready().template.special_tokens}

    def _post(self, path: str, kind: type[B], handle: Callable[[Frontend, B], Prepared | Json]) -> None:
        def prepare(data: bytearray, arrival: float, tenant: str, lane: Lane) -> tuple[Response, Generation | None]:
            body = kind.read(data)
            # Claude Code asks for Anthropic's small model on the side, whichever model it was told to use.
            aside = isinstance(body, CountBody) and (body.model or "").startswith("claude-")
            frontend = self._ready(None if aside else body.model)
            result = handle(replace(frontend, tenant=tenant, eyes=replace(frontend.eyes, waiting=lane.waiting)), body)
            if isinstance(result, dict):
                return _as_json(result), None
            generation, encoder = result
            outputs = self._metrics.measure(generation, arrival)
            return GenerationResponse(encoder, outputs, bool(getattr(body, "stream", False))), generation

        async def route(request: Request) -> Response:
            arrival, frontend = time.monotonic(), self._ready()
            self._check_queue(frontend, kind)
            data = await _receive(request)
            lane = self._lanes[len(data) > request_limits.LARGE_BODY]
            response, generation = await asyncio.wrap_future(
                lane.submit(partial(prepare, data, arrival, request.scope["tenant"], lane))
            )
            if (
                generation
                and generation.constrained
                and not await unless_the_client_leaves(generation.compile_async(), request.receive)
            ):
                raise ApiError(408, "The client left while its grammar was being compiled.")
            self._check_queue(frontend, kind)  # others came while this one was prepared
            return response

        content: Any = {"application/json": {"schema": kind.model_json_schema()}}
        described = {"requestBody": {"required": True, "content": content}}
        self.app.post(path, name=handle.__name__, openapi_extra=described)(route)

    def _check_queue(self, frontend: Frontend, kind: type[Body]) -> None:
        if issubclass(kind, Generating) and frontend.client.open >= frontend.limits.slots + self._max_waiting:
            self._metrics.refused.inc()
            message = f"The queue is full, with {self._max_waiting:,} sequences waiting. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")

    def _ready(self, model: str | None = None) -> Frontend:
        if model and model not in self._names:
            message = f"The model {model[:200]!r} is not served here. Ask for {self._model!r}."
            raise ApiError(404, message, "model_not_found", "model")
        if self._frontend is None:
            raise ApiError(503, "The model is still loading. Try again once /health answers 200.")
        if failure := self._frontend.client.failure:
            raise ApiError(503, str(failure))
        return self._frontend


def _as_json(content: Json) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def _most_tokens(params: SamplingParams, echoed: bool = False) -> int:
    """In all the choices' prompts. Those that come back with their log-probabilities take far more memory."""
    if not echoed and params.prompt_logprobs is None:
        return request_limits.TOKENS
    alternatives = max(params.logprobs or 0, params.prompt_logprobs or 0)
    return min(request_limits.TOKENS, request_limits.SCORES // (alternatives + 2))


def _check_tokens(count: int, most: int) -> None:
    if count > most:
        scored = " with prompt_logprobs, or with echo and this many logprobs" * (most < request_limits.TOKENS)
        raise InvalidRequest(
            f"The prompts of all choices have at least {count:,} tokens, and the limit{scored} is {most:,}. "
            "Split the request."
        )


async def _receive(request: Request) -> bytearray:
    """The type is required, because a page on another site can make a browser send any other without asking."""
    if not request.headers.get("content-type", "").partition(";")[0].strip().lower().endswith(("/json", "+json")):
        raise InvalidRequest("The body must be a JSON object, sent with Content-Type: application/json.")
    data = bytearray()
    try:
        async with asyncio.timeout(request_limits.BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {request_limits.BODY_SECONDS:.0f} seconds.") from None
    return data
