"""The most that one request may ask for. Each figure is well above what agents send, and is listed in the docs."""

from collections.abc import Mapping, Sized

from flashover.spec.errors import InvalidRequest

BODY_BYTES = 64 << 20
LARGE_BODY = 256 << 10  # bytes; past this, a body is prepared where it holds up nobody else
OPEN_BODY_BYTES = 512 << 20  # of all open requests together
OPEN_REQUESTS = 8192  # in any phase, even before their bodies have come
HEAD_SECONDS = 30.0  # for a new connection to send the head of a request
BODY_SECONDS = 60.0  # for a body to arrive, and for a client to take what was sent to it
JSON_MARKS = 1_500_000  # commas and opening brackets, which bound the objects that a body becomes
JSON_DEPTH = 128
SCHEMA_DEPTH = 64
SCHEMA_WIDTH = 1024  # keys of one object
SCHEMA_CHARACTERS = 1 << 20  # of all the schemas and patterns that one request has enforced
MESSAGES = 16384
TOOLS = 1024
ATTACHMENTS = 4096  # images, videos and files
FETCH_SECONDS, FETCHED_BYTES = 30.0, 256 << 20  # for all that one request names by URL
REDIRECTS = 5
STOPS, STOP_LENGTH = 64, 256
TOKEN_IDS = 1024  # in stop_token_ids, and in logit_bias
BAD_WORDS, BANNED_TOKENS = 1024, 4096
SALT_LENGTH = 1024
LOGPROBS = 20
CHOICES = 128  # for one prompt
SEQUENCES = 1024  # prompts times choices
TOKENS = 1 << 21  # in the prompts of all those sequences
SCORES = 1 << 20  # those tokens times two more than `logprobs`, when they are echoed with their log-probabilities
UNREAD_UPDATES, UNREAD_SECONDS = 8192, 20.0  # a client that leaves this many waiting, and takes none for this long


def check_count(name: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise InvalidRequest(f"{name} has {len(items):,} entries, and the limit is {most:,}. Send fewer.")


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(
            "The text holds half of a surrogate pair, or bytes that were not UTF-8. Send valid Unicode."
        ) from None


def check_schema(name: str, value: object, wrapping: int) -> None:
    check_json(name, value, SCHEMA_DEPTH, SCHEMA_WIDTH, wrapping)


def check_json(name: str, value: object, depth: int = JSON_DEPTH, width: int = JSON_MARKS, wrapping: int = 0) -> None:
    """What passes can be walked by recursion, and written as UTF-8. The `wrapping` outer levels do not count."""
    level = [value]
    for _ in range(wrapping + depth + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                check_text(item)
            elif isinstance(item, list | tuple):
                below += item
            elif not isinstance(item, int) and isinstance(item, Mapping):  # the first test is much the quicker
                if len(item) > width:
                    raise InvalidRequest(f"{name} has an object with more than {width:,} keys. Split it.")
                below += [*item, *item.values()]
        if not (level := below):
            return
    raise too_deep(name, depth)


def too_deep(name: str, depth: int = JSON_DEPTH) -> InvalidRequest:
    return InvalidRequest(f"{name} is nested more than {depth} deep. Flatten it.")
