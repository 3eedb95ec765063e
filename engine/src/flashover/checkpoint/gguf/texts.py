"""A GGUF's tokenizer and template, offered as the files that a safetensors checkpoint has for them."""

from functools import cached_property
from typing import Any

import msgspec

from flashover.checkpoint.gguf.finding import Gguf
from flashover.checkpoint.gguf.keys import Keys

_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # types of token
_ENDS = ("<|im_end|>", "<|endoftext|>")  # llama.cpp also stops at these, whichever of them the keys name


class Texts:
    """`Files`, made when they are first read."""

    def __init__(self, model: Gguf) -> None:
        self.origin, self._keys = model.first, Keys(model)
        self._present = self._keys.get("tokenizer.ggml.model", str, "none") not in ("none", "no_vocab")

    def names(self) -> list[str]:
        return list(self._files)

    def paths(self, depth: int) -> list[str]:
        return self.names()

    def size(self, name: str) -> int | None:
        return len(self._files[name]) if name in self._files else None

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._files[name][start : start + length]

    def stop_tokens(self) -> list[int]:
        names = "tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "ple.eos_token_id"
        named = [self._keys.get(name, int) for name in names if name in self._keys]
        return sorted({*named, *(self._tokens.index(end) for end in _ENDS if end in self._tokens)})

    @cached_property
    def _tokens(self) -> list[str]:
        return self._keys.list_of("tokenizer.ggml.tokens", str) if self._present else []

    @cached_property
    def _files(self) -> dict[str, bytes]:
        keys, config = self._keys, {"tokenizer_class": "Qwen2Tokenizer"}  # which decides how text is split into words
        for ours, theirs in ("eos_token", "eos"), ("bos_token", "bos"), ("pad_token", "padding"):
            if 0 <= (token := keys.get(f"tokenizer.ggml.{theirs}_token_id", int, -1)) < len(self._tokens):
                config[ours] = self._tokens[token]
        if "tokenizer.chat_template" in keys:
            config["chat_template"] = keys.get("tokenizer.chat_template", str)
        files = {"tokenizer_config.json": config} | ({"tokenizer.json": self._tokenizer()} if self._present else {})
        return {name: msgspec.json.encode(value) for name, value in files.items()}

    def _tokenizer(self) -> dict[str, Any]:
        keys, tokens = self._keys, self._tokens
        for name, known in ("model", ("gpt2",)), ("pre", ("qwen35", "qwen2")):
            if (found := keys.get(f"tokenizer.ggml.{name}", str, known[0])) not in known:
                raise keys.refuse(f"tokenizer.ggml.{name}", f"is {found[:80]!r}, and Qwen's tokenizer has {known[0]!r}")
        if len(types := keys.list_of("tokenizer.ggml.token_type", int)) != len(tokens):
            raise keys.refuse("tokenizer.ggml.token_type", "does not have an entry for each token")
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            "added_tokens": [
                {"id": number, "content": tokens[number], "special": kind == _CONTROL, **plain}
                for number, kind in enumerate(types)
                if kind in (_CONTROL, _USER_DEFINED)
            ],
            "model": {
                "type": "BPE",
                "vocab": {tokens[number]: number for number, kind in enumerate(types) if kind != _UNUSED},
                "merges": keys.list_of("tokenizer.ggml.merges", str),
            },
        }
