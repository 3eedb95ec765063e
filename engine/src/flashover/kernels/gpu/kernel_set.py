"""The Triton kernels, bound to a card."""

from flashover.kernels.gpu import (
    attention,
    coarse,
    deltanet,
    dense,
    drafts,
    expert_cache,
    experts,
    fetch,
    indexer,
    keys,
    one_token,
    ple,
    positions,
    router,
    sampling,
    sequences,
    streams,
    unpack,
)
from flashover.kernels.gpu.card import Card
from flashover.kernels.kernel_set import Kernels, bind
from flashover.spec.census import Census
from flashover.spec.errors import CheckpointError
from flashover.spec.settings import Settings


def triton_kernels(card: Card, settings: Settings | None = None) -> Kernels:
    if settings is not None and settings.kernels == "rtx":
        card = card.as_rtx()
    return Kernels(
        place_tokens=bind(positions.place_tokens, card),
        linear=bind(dense.linear, card),
        linear_parts=bind(dense.linear_parts, card),
        linear_where=bind(dense.linear_where, card),
        linear_coarse=bind(coarse.linear_coarse, card),
        rescore=bind(coarse.rescore, card),
        inject=bind(streams.inject, card),
        inject_and_norm=bind(streams.inject_and_norm, card),
        mix_streams=bind(streams.mix_streams, card),
        read_token=bind(one_token.read_token, card),
        deltanet=bind(deltanet.deltanet, card),
        try_deltanet=bind(drafts.try_deltanet, card),
        keep_deltanet=bind(drafts.keep_deltanet, card),
        store_keys=bind(keys.store_keys, card),
        choose_blocks=bind(indexer.choose_blocks, card),
        attend=bind(attention.attend, card),
        route=bind(router.route, card),
        arrange_experts=unpack.arrange_experts,
        run_experts=bind(experts.run_experts, card),
        admit_experts=bind(expert_cache.admit_experts, card),
        await_records=bind(expert_cache.await_records, card),
        move_records=bind(expert_cache.move_records, card),
        embed=bind(ple.embed, card),
        request_rows=bind(fetch.request_rows, card),
        gather_ngrams=bind(ple.gather_ngrams, card),
        add_ngrams=bind(ple.add_ngrams, card),
        sample=bind(sampling.sample, card),
        extend=bind(sequences.extend, card),
        accept_drafts=bind(sequences.accept_drafts, card),
        keep_streams=bind(sequences.keep_streams, card),
    )


def check_geometry(census: Census) -> None:
    """Refuse the sizes that the kernels cannot tile."""
    config = census.config
    widths = {
        "head_dim": config.attention.width,
        "indexer_head_dim": config.attention.index_width,
        "linear_key_head_dim": config.deltanet.key_width,
        "linear_value_head_dim": config.deltanet.value_width,
    }
    for name, width in widths.items():
        if width not in (16, 32, 64, 128, 256):
            raise CheckpointError(
                f"{name} is {width}, and the GPU kernels need a power of two from 16 to 256. Pass --device cpu."
            )
    for layer, formats in enumerate(filter(None, (*census.experts, census.mtp))):
        for form in (formats.gate_up, formats.down):
            group = form.block[1]
            if form.kind == "int4" and group not in (16, 32) and group % unpack.RUN:
                raise CheckpointError(
                    f"Layer {layer}'s experts have INT4 groups of {group}, and the GPU kernels need 16, 32 or a "
                    "multiple of 64. Use a checkpoint with such groups, or pass --device cpu."
                )
