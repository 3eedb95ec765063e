"""Text to tokens, and tokens to bytes."""

import codecs
import re
from pathlib import Path
from typing import Any

import tokenizers

from flashover.checkpoint.files import Files, Folder, read_json, read_text
from flashover.frontend import request_limits
from flashover.frontend.authorship import MARKS, marked
from flashover.spec.errors import CheckpointError, InvalidRequest

_MARKUP = {"<think>", "</think>", "<tool_call>", "</tool_call>"}  # the reply's parser must see these, special or not
_SLICE = 1 << 16  # characters
_SLACK = 64  # more tokens than a cut between two slices can add
_UNCHECKED = 1 << 20  # bytes of text that may be encoded before they are known to be within a limit
_END_OF_WORD = re.compile(r"(?<=\w)[ \n,.\u3001\u3002\uff0c]")
_AROUND = 256  # characters on each side of a cut that are checked to have the same tokens without it
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"  # every one of Qwen's patterns starts with these
_WORDS = (
    _CONTRACTIONS,
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_ALPHABET = _byte_alphabet()


def _configure(inner: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Do what transformers does with Qwen's tokenizer.json and the tokenizer_config.json beside it.

    It takes only the vocabulary from the file, and splits text as the model was trained to see it. A file that an older
    class has saved again holds that class's pattern, which parts letters from their combining marks.
    """
    named = str(config.get("tokenizer_class")).startswith("Qwen")
    splitting = inner.pre_tokenizer.__getstate__().decode() if inner.pre_tokenizer else ""
    if isinstance(inner.model, tokenizers.models.BPE) and (named or _CONTRACTIONS in splitting):
        steps = tokenizers.pre_tokenizers
        words = steps.Split(tokenizers.Regex("|".join(_WORDS)), "isolated")
        inner.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
        inner.normalizer, inner.decoder = tokenizers.normalizers.NFC(), tokenizers.decoders.ByteLevel()
    listed = config.get("added_tokens_decoder")
    while isinstance(listed, dict):  # it may list tokens that follow the last one of tokenizer.json
        match listed.get(str(inner.get_vocab_size())):
            case {"content": str(content), **entry} if content and inner.token_to_id(content) is None:
                inner.add_tokens([tokenizers.AddedToken(content, special=entry.get("special") is True)])
            case _:
                break


def _ids(encoder: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    """Unlike `encode`, the batch call releases the GIL."""
    return encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _ids_by_slices(encoder: tokenizers.Tokenizer, text: str) -> list[int]:
    """The library needs over 100 bytes for each byte of text, so a long text is cut where that changes no token."""
    tokens, start, position = [], 0, _SLICE
    while found := _END_OF_WORD.search(text, position):
        cut = found.start()
        before, after = text[cut - _AROUND : cut], text[cut : cut + _AROUND]
        if _ids(encoder, before) + _ids(encoder, after) == _ids(encoder, before + after):
            tokens += _ids(encoder, text[start:cut])
            start = cut
        position = cut + _SLICE
    return tokens + _ids(encoder, text[start:])


class Tokenizer:
    """Without a `tokenizer.json` it encodes nothing. An id that it does not know is spelled like `<123>`."""

    def __init__(self, folder: Path | Files, borrowed: bool = False) -> None:
        """A `borrowed` tokenizer was made for another model."""
        files = Folder(folder) if isinstance(folder, Path) else folder
        text = read_text(files, "tokenizer.json")
        self.present = text is not None
        self._complete = self.present and not borrowed
        self._inner = tokenizers.Tokenizer(tokenizers.models.BPE())
        if text is not None:
            try:
                self._inner = tokenizers.Tokenizer.from_str(text)
            except Exception as error:  # the library raises nothing narrower
                raise CheckpointError(
                    f"{files.origin}/tokenizer.json cannot be read ({error}). Download it again."
                ) from None
            _configure(self._inner, read_json(files, "tokenizer_config.json") or {})
        self._inner.no_truncation()
        self._inner.no_padding()
        self.byte_level = isinstance(self._inner.decoder, tokenizers.decoders.ByteLevel)
        added = self._inner.get_added_tokens_decoder()
        self._spellings = {token: entry.content.encode() for token, entry in added.items()}
        self.special = {token for token, entry in added.items() if entry.special and entry.content not in _MARKUP}
        self._controls = {
            entry.content: token
            for token, entry in added.items()
            if len(entry.content) > 1
            and entry.content[0] in MARKS
            and (entry.special or re.fullmatch(r"<.+>", entry.content))
        }
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._plain = tokenizers.Tokenizer(self._inner.model)  # the same vocabulary, without the added tokens
        self._plain.normalizer, self._plain.pre_tokenizer = self._inner.normalizer, self._inner.pre_tokenizer

    def as_json(self) -> bytes:
        return self._inner.to_str().encode()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if not self.present:
            raise InvalidRequest("This checkpoint has no tokenizer.json. Send token ids, or add that file to it.")
        request_limits.check_text(text)
        if add_special_tokens and self._inner.num_special_tokens_to_add(False):
            return _ids(self._inner, text, add_special_tokens)
        return _ids_by_slices(self._inner, text)

    def encode_rendered(self, text: str) -> list[int]:
        """Only what the template itself wrote becomes control tokens. The same spellings from a caller stay text."""
        twin, found = marked(text), list(self._control.finditer(text))
        controls = [match for match in found if twin[match.start()] != match[0][0]]
        if len(controls) == len(found):
            return self.encode(text)
        tokens, start = [], 0
        for match in controls:
            tokens += [*self._encode_text(text[start : match.start()]), self._controls[match[0]]]
            start = match.end()
        return tokens + self._encode_text(text[start:])

    def _encode_text(self, text: str) -> list[int]:
        return _ids_by_slices(self._plain if self._control.search(text) else self._inner, text)

    def count_past(self, text: str, most: int, rendered: bool = False) -> int | None:
        """Estimate the tokens of a text that surely has more than `most`, having read no more of it than that takes."""
        if len(text.encode(errors="replace")) <= max(_SLICE, min(4 * most, _UNCHECKED)):  # it is soon counted exactly
            return None
        count, encode = 0, self.encode_rendered if rendered else self.encode
        for start in range(0, len(text), _SLICE):
            count += len(encode(text[start : start + _SLICE])) - _SLACK
            if count > most:
                return count * len(text) // min(len(text), start + _SLICE)
        return None

    def piece(self, token: int) -> str | None:
        return self._inner.id_to_token(token)

    def find(self, piece: str) -> int | None:
        return self._inner.token_to_id(piece)

    def is_padding(self, token: int) -> bool:
        """A model's vocabulary is often rounded up past the tokenizer's, with ids that stand for no text."""
        return self._complete and self._inner.id_to_token(token) is None

    def spell(self, token: int) -> bytes:
        """Return a token's bytes, which may begin or end inside a character."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def _spell(self, token: int) -> bytes:
        piece = self._inner.id_to_token(token)
        if piece is None:
            return f"<{token}>".encode()
        if self.byte_level:
            return bytes(map(_ALPHABET.__getitem__, piece)) if set(piece) <= _ALPHABET.keys() else piece.encode()
        # Other decoders drop a first token's leading space, so read the token where it follows another.
        return self._inner.decode([token, token])[len(self._inner.decode([token])) :].encode()


class Detokenizer:
    """Turns tokens into text one at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special if skip_special_tokens else set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, token: int) -> str:
        if token in self._skipped or self._tokenizer.is_padding(token):
            return ""
        return self._utf8.decode(self._tokenizer.spell(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
