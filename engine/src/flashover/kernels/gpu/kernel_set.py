"""The Triton kernels, bound to a card."""

from functools import partial

from flashover.kernels.gpu import (
    attention,
    deltanet,
    dense,
    drafts,
    experts,
    fetch,
    indexer,
    keys,
    one_token,
    ple,
    router,
    sampling,
    streams,
    unpack,
)
from flashover.kernels.gpu.card import Card
from flashover.kernels.kernel_set import Kernels
from flashover.spec.census import Census
from flashover.spec.errors import CheckpointError


def triton_kernels(card: Card) -> Kernels:
    return Kernels(
        linear=partial(dense.linear, card),
        linear_parts=partial(dense.linear_parts, card),
        linear_where=partial(dense.linear_where, card),
        inject=partial(streams.inject, card),
        inject_and_norm=partial(streams.inject_and_norm, card),
        mix_streams=partial(streams.mix_streams, card),
        read_token=partial(one_token.read_token, card),
        deltanet=partial(deltanet.deltanet, card),
        try_deltanet=partial(drafts.try_deltanet, card),
        keep_deltanet=partial(drafts.keep_deltanet, card),
        store_keys=partial(keys.store_keys, card),
        choose_blocks=partial(indexer.choose_blocks, card),
        attend=partial(attention.attend, card),
        route=partial(router.route, card),
        arrange_experts=unpack.arrange_experts,
        run_experts=partial(experts.run_experts, card),
        embed=partial(ple.embed, card),
        request_rows=partial(fetch.request_rows, card),
        gather_ngrams=partial(ple.gather_ngrams, card),
        add_ngrams=partial(ple.add_ngrams, card),
        sample=partial(sampling.sample, card),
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
