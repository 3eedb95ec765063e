"""Common cards, by their makers' figures. Memory is what the driver reports, which is less than the box says."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

from flashover.spec.errors import SettingsError

MOST_CARDS = 64


@dataclass(frozen=True)
class CardType:
    name: str
    memory: int  # bytes
    bandwidth: float  # bytes a second
    products: float  # dense 16-bit operations a second, summed in float32
    bfloat16: bool


CARDS = {
    name: CardType(name, int(gib * 2**30), gigabytes * 1e9, teraflops * 1e12, bfloat16)
    for name, gib, gigabytes, teraflops, bfloat16 in (
        ("v100-32gb", 31.7, 900, 112, False),
        ("v100-16gb", 15.7, 900, 112, False),
        ("t4", 14.5, 320, 65, False),
        ("rtx2080ti", 10.5, 616, 54, False),
        ("rtx8000", 47.2, 672, 130, False),
        ("a10", 22.0, 600, 125, True),
        ("a40", 44.3, 696, 150, True),
        ("a6000", 47.4, 768, 155, True),
        ("a100-80gb", 79.1, 1935, 312, True),
        ("a100-40gb", 39.3, 1555, 312, True),
        ("rtx3090", 23.5, 936, 71, True),
        ("rtx4090", 23.5, 1008, 165, True),
        ("rtx5090", 31.3, 1792, 209, True),
        ("rtxpro6000", 94.9, 1792, 500, True),
        ("l4", 21.9, 300, 121, True),
        ("l40s", 44.3, 864, 362, True),
        ("h100", 79.18, 3350, 989, True),
        ("h200", 139.8, 4800, 989, True),
        ("mi210", 63.9, 1638, 181, True),
        ("mi300x", 191.9, 5300, 1307, True),
    )
}

_NUMBER = r"([0-9]{1,6}(?:\.[0-9]+)?)"
_FIGURES = re.compile(rf"{_NUMBER}(gib?|gb?):{_NUMBER}gb/s(?::{_NUMBER}tflops)?(:bf16)?")
_BY_FIGURES = "or give its figures, as in 2x24GiB:900GB/s or 2x24GiB:900GB/s:120TFLOPS:bf16"


def read_cards(text: str) -> list[CardType]:
    """Read a list such as `2xrtx8000,2xv100-32gb`."""
    cards: list[CardType] = []
    for entry in text.split(","):
        found = re.fullmatch(r"(?:([0-9]{1,9})[x*\N{MULTIPLICATION SIGN}])?(.*)", re.sub(r"\s", "", entry.lower()))
        assert found is not None
        count = int(found[1] or 1)
        if not 1 <= count <= MOST_CARDS - len(cards):
            raise SettingsError(f"--gpus must list from 1 to {MOST_CARDS} cards, with at least one in each entry.")
        cards += [_read_card(found[2])] * count
    return cards


def recognise(driver_name: str, memory: int) -> CardType | None:
    """Find a name such as `Tesla V100-SXM2-32GB` in the catalogue."""
    words = re.findall(r"[a-z0-9]+", driver_name.lower().replace("v100s", "v100"))
    runs = {"".join(words[first:stop]) for stop in range(len(words) + 1) for first in range(stop)}
    found = [card for card in CARDS.values() if card.name.partition("-")[0] in runs]
    return min(found, key=lambda card: abs(card.memory - memory), default=None)


def _read_card(text: str) -> CardType:
    if figures := _FIGURES.fullmatch(text):
        size, _, gigabytes, teraflops, bfloat16 = figures.groups()  # a card's "GB" are always GiB
        bandwidth = float(gigabytes) * 1e9
        products = float(teraflops) * 1e12 if teraflops else bandwidth * 125  # the V100's ratio
        if min(float(size), bandwidth, products) <= 0:
            raise SettingsError(f"The card {text!r} has a figure of zero. Give its real figures.")
        return CardType(text, int(float(size) * 2**30), bandwidth, products, bool(bfloat16))
    plain = re.sub(r"nvidia|tesla|quadro|geforce|amd|[-_]", "", text)
    plain = re.sub(r"(?<=[0-9])g(ib?)?$", "gb", plain)
    for name, card in CARDS.items():
        if plain in {spelling + size for spelling in _spellings(name) for size in _sizes(card)}:
            return card
    if sized := [card for name, card in CARDS.items() if name.startswith(f"{plain}-")]:
        return max(sized, key=lambda card: card.memory)  # a plan prints the whole name
    hint = "".join(f" Did you mean {name}?" for name in get_close_matches(text, CARDS, 1))
    raise SettingsError(f"{text!r} is not a known card.{hint} Name one of {', '.join(CARDS)}, {_BY_FIGURES}.")


def _spellings(name: str) -> set[str]:
    model = name.partition("-")[0]
    return {model, model.removeprefix("rtx"), f"rtx{model}"}


def _sizes(card: CardType) -> set[str]:
    """A size is needed where the name has one, and otherwise may be given if it is near the card's."""
    if size := card.name.partition("-")[2]:
        return {size}
    gib = card.memory >> 30
    return {"", *(f"{size}gb" for size in range(gib, gib + 5))}
