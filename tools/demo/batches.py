"""Turns conversations into padded batches, with the targets of each loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from tools.demo.checkpoint import GEOMETRY, POSITIONS
from tools.demo.conversations import Conversation
from tools.demo.marks import plain, read_marks
from tools.demo.pictures import END, IMAGE_PAD, VIDEO_PAD, Picture

NONE = -100  # cross_entropy's ignore_index
BLOCK = GEOMETRY["indexer_compress_ratio"]
NO_THOUGHT = "\n</think>\n\n"  # belongs to the prompt when thinking is off


@dataclass
class Example:
    tokens: list[int]
    positions: list[tuple[int, int, int]]
    replies: list[tuple[range, set[int]]]  # the tokens that predict a reply, and the blocks that they must see
    sources: dict[int, int]  # from a token to the one that it must copy next
    pictures: dict[int, Picture]  # by their first tokens


@dataclass
class Batch:
    tokens: Tensor  # [rows, length]
    positions: Tensor  # [3, rows, length]
    targets: Tensor  # [rows, length], the next token or NONE
    sources: Tensor  # [rows, length], an index into the row or NONE
    evidence: Tensor  # [rows, length, blocks], bool
    pads: Tensor  # [rows, length], bool
    pictures: list[Picture]  # in the order of the pads


def encode(talk: Conversation, tokenizer: PreTrainedTokenizerFast) -> Example:
    marked = tokenizer.apply_chat_template(talk.messages, tools=talk.tools, tokenize=False)
    text, marks = plain(marked), read_marks(marked)
    encoding = tokenizer.backend_tokenizer.encode(text)
    tokens = encoding.ids

    def span(characters: range) -> range:
        return range(encoding.char_to_token(characters[0]), encoding.char_to_token(characters[-1]) + 1)

    copies = [(span(source), span(copy), len(copy) == 1) for source, copy in marks.copies]
    pads, end = tokenizer.convert_tokens_to_ids([IMAGE_PAD, VIDEO_PAD]), tokenizer.convert_tokens_to_ids(END)
    firsts = [at for at, token in enumerate(tokens) if token in pads and tokens[at - 1] != token]
    pictures = dict(zip(firsts, talk.pictures, strict=True))
    replies, sources = [], {}
    for offset in marks.lessons:
        first = encoding.char_to_token(offset + len(NO_THOUGHT) * text.startswith(NO_THOUGHT, offset))
        reply = range(first - 1, tokens.index(tokenizer.eos_token_id, first))
        blocks: set[int] = set()
        if end in tokens[replies[-1][0].stop if replies else 0 : first]:  # the reply is about the newest picture
            last = first - tokens[first::-1].index(end)
            blocks.add((last - 1) // BLOCK)
        for source, copy, lone_digit in copies:
            if copy.start in reply:
                # The words before a value say what it is, and the token after it says that it has ended.
                blocks.update(token // BLOCK for token in range(max(source.start - 2, 0), source.stop + 1))
                sources[copy.start - 1] = source.start
                if len(copy) == len(source) and not lone_digit:
                    sources |= {token: source.start + n + 1 for n, token in enumerate(copy)}
        replies.append((reply, blocks))
    gaps = [encoding.char_to_token(offset) for offset in marks.gaps]
    return Example(tokens, _place(_stretch(talk.rng, len(tokens), gaps), pictures), replies, sources, pictures)


def _place(positions: list[int], pictures: dict[int, Picture]) -> list[tuple[int, int, int]]:
    """Give each picture's tokens their rows and columns, and move up the text that follows."""
    places: list[tuple[int, int, int]] = []
    saved = 0
    while (at := len(places)) < len(positions):
        start = positions[at] - saved
        if picture := pictures.get(at):
            places += [(start, start + y, start + x) for y in range(picture.rows) for x in range(picture.columns)]
            saved += picture.rows * picture.columns - max(picture.rows, picture.columns)
        else:
            places.append((start, start, start))
    return places


def _stretch(rng: Random, length: int, gaps: list[int]) -> list[int]:
    """Jump ahead at a gap or two, so that short examples teach the rotary embedding every distance."""
    positions = list(range(length))
    for gap in rng.sample(gaps, min(len(gaps), rng.choice([0, 1, 2]))):
        jump = int((POSITIONS - 1 - positions[-1]) * rng.random() ** 2)
        positions[gap:] = [position + jump for position in positions[gap:]]
    return positions


def collate(examples: list[Example], padding: int, device: torch.device) -> Batch:
    """Pads on the right, where a causal model needs no mask."""
    shape = len(examples), -(-max(len(example.tokens) for example in examples) // BLOCK) * BLOCK
    tokens, positions = torch.full(shape, padding), torch.zeros(3, *shape, dtype=torch.long)
    pads = torch.zeros(shape, dtype=torch.bool)
    targets, sources = torch.full(shape, NONE), torch.full(shape, NONE)
    evidence = torch.zeros(*shape, shape[1] // BLOCK, dtype=torch.bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)] = torch.tensor(example.tokens)
        positions[:, row, : len(example.tokens)] = torch.tensor(example.positions).T
        for first, picture in example.pictures.items():
            pads[row, first : first + picture.rows * picture.columns] = True
        sources[row, list(example.sources)] = torch.tensor(list(example.sources.values()), dtype=torch.long)
        for reply, blocks in example.replies:
            targets[row, reply.start : reply.stop] = tokens[row, reply.start + 1 : reply.stop + 1]
            evidence[row, reply.start : reply.stop, list(blocks)] = True
    pictures = [picture for example in examples for picture in example.pictures.values()]
    return Batch(*(tensor.to(device) for tensor in (tokens, positions, targets, sources, evidence, pads)), pictures)


def group_by_length(examples: list[Example], tokens: int) -> Iterator[list[Example]]:
    group: list[Example] = []
    for example in sorted(examples, key=lambda example: len(example.tokens)):
        if group and (len(group) + 1) * len(example.tokens) > tokens:
            yield group
            group = []
        group.append(example)
    yield group
