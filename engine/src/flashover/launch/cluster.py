"""What the nodes must agree on, and how many ranks each of them runs."""

from importlib.metadata import version
from itertools import combinations, pairwise

from flashover.checkpoint.fingerprint import fingerprint
from flashover.checkpoint.opening import Checkpoint
from flashover.plan.stages import stages_asked
from flashover.spec.errors import SettingsError
from flashover.spec.naming import as_flag
from flashover.spec.settings import NodeSettings, Settings, declarations
from flashover.wire.link import Terms


def terms(checkpoint: Checkpoint, settings: Settings, nodes: NodeSettings, gpu: bool) -> Terms:
    """Each node has its own paths, and its own choice of card."""
    flags = {name: getattr(settings, name) for name, each in declarations(Settings).items() if not each.local}
    return {
        "Flashover version": version("flashover"),
        "checkpoint fingerprint": fingerprint(checkpoint),
        "kind of device": "GPU" if gpu else "CPU",
        "--nnodes": str(nodes.nnodes),
        "--prefix-cache-dir": "unset" if settings.prefix_cache_dir is None else "set",
    } | {as_flag(name): "unset" if value is None else str(value) for name, value in flags.items()}


def deal_ranks(settings: Settings, cards: list[int]) -> list[int]:
    """Give each node a run of whole stages, in proportion to its cards. A node without any counts as having one."""
    cards = [max(1, count) for count in cards]
    widths, stages = settings.tensor_parallel_size, stages_asked(settings)
    if widths is None and stages is None:
        return cards
    if not isinstance(widths, tuple):
        widths = (widths or 1,) * (stages or len(cards))
    if len(widths) < len(cards):
        raise SettingsError(
            f"There are more nodes ({len(cards)}) than stages ({len(widths)}), and a stage cannot span nodes. "
            f"Pass --pipeline-parallel-size {len(cards)} or more, or use fewer nodes."
        )
    cuts = combinations(range(1, len(widths)), len(cards) - 1)
    deals = ([sum(widths[start:stop]) for start, stop in pairwise((0, *cut, len(widths)))] for cut in cuts)
    return min(deals, key=lambda deal: max(ranks / count for ranks, count in zip(deal, cards, strict=True)))
