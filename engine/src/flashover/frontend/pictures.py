"""From a conversation's attachments to the pictures in its prompt.

A client sends its whole history again with every turn, so a refusal of anything old would end the conversation. Only
what is in the user's newest message is refused. Any other attachment that cannot be used becomes a line that says so.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, cast

from flashover.frontend import request_limits
from flashover.frontend.attachments import Attachment, AttachmentRefused, Part, at_marks, left_out
from flashover.frontend.decoders import Decoders, File, Result
from flashover.frontend.fetching import check_size, fetch
from flashover.frontend.tokenizer import Tokenizer
from flashover.spec.errors import EngineError, InvalidRequest
from flashover.spec.naming import setting
from flashover.spec.vision import VisionConfig
from flashover.wire.media import Decode, Decoded, Kind, Sizes, Unusable
from flashover.wire.pictures import Picture, Pixels
from flashover.wire.steps import Limits

_START, _END = "<|vision_start|>", "<|vision_end|>"
_PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_AT_ONCE = 3  # of one request's files that are being decoded, which leaves a process for the others

Message = dict[str, Any]


def sizes_for(vision: VisionConfig, limits: Limits) -> Sizes:
    """No image or video takes more than half of the context."""
    half = max(1, limits.max_model_len // 2) * vision.side**2
    image, video = min(limits.picture_tokens * vision.side**2, half), min(vision.video_pixels[1], 2 * half)
    return Sizes(vision.side, (min(vision.image_pixels[0], image), image), (min(vision.video_pixels[0], video), video))


@dataclass(frozen=True)
class Shown:
    """An image or a video that the model will see."""

    file: File
    decoded: Decoded

    @property
    def tokens(self) -> int:
        return self.decoded.rows * self.decoded.columns * sum(self.decoded.spans)

    def digest(self, number: int) -> bytes:
        """That of one of its pictures."""
        return blake2b(self.file.digest + number.to_bytes(4), digest_size=16).digest()


@dataclass(frozen=True)
class Gallery:
    """A prompt's pictures, and the files from which their pixels come."""

    decoders: Decoders | None = None
    pictures: list[Picture] = field(default_factory=list)
    sources: dict[bytes, tuple[File, int]] = field(default_factory=dict)  # by digest

    def cut(self, first: int, stop: int) -> "Gallery":
        """For a prompt of which only these tokens are kept."""
        kept = [each for each in self.pictures if each.end > first and each.starts[0] < stop]
        if any(each.starts[0] < first or each.end >= stop for each in kept):
            raise InvalidRequest("truncate_prompt_tokens would cut an image or a video. Change it, or leave that out.")
        moved = [Picture(x.digest, x.rows, x.columns, [start - first for start in x.starts]) for x in kept]
        return Gallery(self.decoders, moved, self.sources)

    def supply(self, digest: bytes, send: Callable[[Pixels], None], fail: Callable[[EngineError], None]) -> None:
        """Call `send` with a picture's pixels, now or from another thread."""
        assert self.decoders is not None
        file, number = self.sources[digest]

        def deliver(future: Future[Result]) -> None:
            try:
                answer, pixels = future.result()
                if isinstance(answer, Unusable):
                    raise EngineError(f"The {file.order.kind} could not be decoded a second time: {answer.reason}.")
                send(Pixels(digest, memoryview(pixels[number])))
            except Exception as error:  # or the request would wait for ever
                fail(EngineError(str(error)))

        try:
            self.decoders.decode(file).add_done_callback(deliver)
        except EngineError as error:
            fail(error)


@dataclass(frozen=True)
class Eyes:
    """What a frontend has to see with. Without decoders, `blind` says why."""

    decoders: Decoders | None = None
    domains: tuple[str, ...] = ()
    most: Mapping[str, int] = field(default_factory=dict)  # of each kind, in a request
    blind: str = "this checkpoint has no vision tower"
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext  # is entered around each long wait

    def settle(
        self, messages: list[Message], found: list[Attachment], newest: set[Attachment], tenant: str, most: int
    ) -> list[Shown] | int:
        """Replace the marks in the messages, by parts for the template or by lines. Return what is shown, in order.

        Once the pictures alone are known to have more than `most` tokens, return their count so far instead.
        """
        request_limits.check_count("The list of images, videos and files", found, request_limits.ATTACHMENTS)
        if not found:
            return []
        parts = [at_marks(message["content"], found) for message in messages]
        ordered = [part for own in parts for part in own if isinstance(part, Attachment)]
        for kind in _PADS:
            if (count := sum(each.kind == kind for each in ordered)) > self.most.get(kind, count):
                raise InvalidRequest(
                    f"This server takes at most {self.most[kind]:,} of a request's {kind}s, and this one has "
                    f"{count:,}. Send fewer, or restart with a higher {setting('limit_mm_per_prompt')}."
                )
        outcomes: dict[Attachment, Shown | str] = {}
        tokens = 0
        with self.waiting() if self.decoders else nullcontext():
            for attachment, outcome in self._outcomes(sorted(ordered, key=lambda each: each not in newest), tenant):
                if isinstance(outcome, str) and attachment in newest:
                    remedy = (
                        "Send a data URL of another" if self.decoders and attachment.kind in _PADS else "Leave it out"
                    )
                    raise AttachmentRefused(attachment.kind, attachment.where, outcome, remedy)
                outcomes[attachment] = outcome
                if isinstance(outcome, Shown) and (tokens := tokens + outcome.tokens) > most:
                    return tokens
        for message, own in zip(messages, parts, strict=True):
            message["content"] = _content(own, outcomes)
        return [outcome for attachment in ordered if isinstance(outcome := outcomes[attachment], Shown)]

    def spell_out(self, tokens: list[int], shown: list[Shown], tokenizer: Tokenizer) -> tuple[list[int], Gallery]:
        """Give each pad that the template wrote its picture's number of tokens."""
        if not shown:
            return tokens, Gallery()
        start, end, *pads = map(tokenizer.find, (_START, _END, *_PADS.values()))
        places = [place for place, token in enumerate(tokens) if token in pads]
        if [tokens[place] for place in places] != [tokenizer.find(_PADS[each.file.order.kind]) for each in shown]:
            raise InvalidRequest(
                "The chat template does not give each image and video its place. Restart with the model's own."
            )
        prompt, gallery, done = list[int](), Gallery(self.decoders), 0
        for place, each in zip(places, shown, strict=True):
            decoded, pad = each.decoded, tokens[place]
            # Each pair of a video's frames has ends of its own, in place of the whole video's.
            wrapped = bool(decoded.seconds) and tokens[place - 1 : place + 2] == [start, pad, end]
            prompt += tokens[done : place - wrapped]
            done, times = place + 1 + wrapped, iter(decoded.seconds)
            for number, spans in enumerate(decoded.spans):
                picture = Picture(each.digest(number), decoded.rows, decoded.columns, [])
                for _ in range(spans):
                    prompt += tokenizer.encode(f"<{next(times):.1f} seconds>{_START}") if decoded.seconds else ()
                    picture.starts.append(len(prompt))
                    prompt += [pad] * picture.span + (tokenizer.encode(_END) if decoded.seconds else [])
                gallery.pictures.append(picture)
                gallery.sources[picture.digest] = each.file, number
        return prompt + tokens[done:], gallery

    def _outcomes(self, attachments: list[Attachment], tenant: str) -> Iterator[tuple[Attachment, Shown | str]]:
        """Yield what is to be shown for each, or why nothing is."""
        wanted = []
        for each in attachments:
            if reason := self._objection(each):
                yield each, reason
            else:
                wanted.append(each)
        if (decoders := self.decoders) is None:
            return
        urls = (each.source for each in wanted if isinstance(each.source, str) and not _is_data(each.source))
        fetched = fetch(list(dict.fromkeys(urls)), self.domains)
        coming = deque[tuple[Attachment, File, Future[Result]]]()
        for each in wanted:
            try:
                file = _file(each, fetched, decoders.sizes, tenant)
            except InvalidRequest as error:
                yield each, str(error)
                continue
            if known := decoders.known(file):
                yield each, _outcome(file, known)
            else:
                coming.append((each, file, decoders.decode(file)))
            if len(coming) == _AT_ONCE:
                first, file, future = coming.popleft()
                yield first, _outcome(file, future.result()[0])
        yield from ((each, _outcome(file, future.result()[0])) for each, file, future in coming)

    def _objection(self, attachment: Attachment) -> str:
        if attachment.kind not in _PADS:
            return "the model takes only text, images and video"
        if self.decoders is None:
            return self.blind
        return "" if attachment.source else "it has neither a URL nor data, and this server keeps no uploaded files"


def _is_data(url: str) -> bool:
    return url[:5].lower() == "data:"


def _file(attachment: Attachment, fetched: dict[str, bytes | str], sizes: Sizes, tenant: str) -> File:
    """The type that a URL declares is passed over, since clients often get it wrong."""
    data = attachment.source or b""
    if isinstance(data, str) and _is_data(data):
        head, _, data = data.partition(",")
        if not head.strip().lower().endswith("base64"):
            raise InvalidRequest("its URL does not start like data:image/png;base64,")
        check_size(len(data) * 3 // 4)
    elif isinstance(data, str) and isinstance(data := fetched[data], str):
        raise InvalidRequest(data)
    return File(Decode(cast(Kind, attachment.kind), isinstance(data, str), sizes), data, tenant)


def _outcome(file: File, answer: Decoded | Unusable) -> Shown | str:
    return answer.reason if isinstance(answer, Unusable) else Shown(file, answer)


def _content(parts: list[Part], outcomes: dict[Attachment, Shown | str]) -> str | list[dict[str, str]]:
    """It stays a string unless something is shown."""
    content: list[dict[str, str]] = []
    after_line = False
    for part in parts:
        if isinstance(part, Attachment) and isinstance(outcomes[part], Shown):
            content.append({"type": part.kind})
            continue
        line = isinstance(part, Attachment)
        text = part if isinstance(part, str) else left_out(part.kind, str(outcomes[part]))
        apart = (line or after_line) and content and "text" in content[-1]
        content.append({"type": "text", "text": "\n\n" * bool(apart) + text})
        after_line = line
    return "".join(part["text"] for part in content) if all("text" in part for part in content) else content
