"""The parts of the Responses API that read what is stored."""

from typing import Any

import msgspec

from flashover.frontend import request_limits
from flashover.server.errors import ApiError
from flashover.server.store import Json, Store, Stored
from flashover.spec.errors import InvalidRequest

_WHY = (
    "It was made with store set to false, under another key or before a restart, or has been deleted or has made room "
    "for newer ones."
)
_RESEND = "Send the whole conversation as input."
_MOST_LISTED = 100


def recall(store: Store, previous: str | None, given: list[Any]) -> list[bytes]:
    """Return the whole conversation's items as JSON: the previous response's, and then those that are given."""
    items: list[bytes] = []
    if previous is not None:
        if (stored := store.get(previous)) is None:
            message = f"Previous response with id {previous[:100]!r} not found. {_WHY} {_RESEND}"
            raise ApiError(400, message, "previous_response_not_found", "previous_response_id")
        items = stored.items
    request_limits.check_count("input", range(len(items) + len(given)), 4 * request_limits.MESSAGES)
    items += [_referred_to(store, item) or msgspec.json.encode(item) for item in given]
    if sum(map(len, items)) > 2 * request_limits.BODY_BYTES:
        raise InvalidRequest(
            f"With the stored items, the input is larger than {request_limits.BODY_BYTES >> 19} MiB. Send less."
        )
    return items


def _referred_to(store: Store, item: Any) -> bytes | None:
    match item:
        case {"id": str(name), **rest} if rest.get("type") == "item_reference" or not any(rest.values()):
            if (found := store.item(name)) is None:
                raise ApiError(404, f"Item with id {name[:100]!r} not found. {_WHY} {_RESEND}", param="input")
            return found
        case {"type": "reasoning", "id": str(name)} if not (item.get("content") or item.get("encrypted_content")):
            return store.item(name)  # clients that know only OpenAI's summaries send the thinking back empty
    return None


def retrieve(store: Store, name: str) -> Json:
    stored = _find(store, name)
    response: Json = msgspec.json.decode(stored.fields)
    return response | {"output": list(map(msgspec.Raw, stored.output))}


def delete(store: Store, name: str) -> Json:
    if not store.delete(name):
        raise _missing(name)
    return {"id": name, "object": "response", "deleted": True}


def list_input(store: Store, name: str, after: str | None, limit: str, order: str) -> Json:
    if order not in ("asc", "desc") or limit not in map(str, range(1, _MOST_LISTED + 1)):
        raise InvalidRequest(f'order must be "asc" or "desc", and limit a whole number from 1 to {_MOST_LISTED}.')
    items = [as_listed(msgspec.json.decode(item), f"in_{at}") for at, item in enumerate(_find(store, name).input)]
    items = items if order == "asc" else items[::-1]
    if after is not None:
        places = {item["id"]: at for at, item in enumerate(items)}
        if after not in places:
            raise InvalidRequest("after names no item of this response's input. Give the last_id of a page.")
        items = items[places[after] + 1 :]
    page = items[: int(limit)]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": None, "last_id": None}
    return {"object": "list", "data": page, **ends, "has_more": len(items) > len(page)}


def as_listed(item: Json, name: str) -> Json:
    """Fill in what a request may leave out of an item. `name` is its id, unless it has one."""
    if isinstance(text := item.get("content"), str) and "role" in item:
        kind: Json = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {}
        item = item | {"content": [{"type": "input_text", "text": text} | kind]}
    own = {"id": item["id"]} if isinstance(item.get("id"), str) else {"id": name}
    return {"type": "message", "status": "completed"} | {k: v for k, v in item.items() if v is not None} | own


def _find(store: Store, name: str) -> Stored:
    if (stored := store.get(name)) is None:
        raise _missing(name)
    return stored


def _missing(name: str) -> ApiError:
    return ApiError(404, f"Response with id {name[:100]!r} not found. {_WHY}")
