"""The PLE gather reads host memory at whatever row the hash gives, so its constants are checked before it runs."""

from flashover.spec.config import ModelConfig
from flashover.spec.errors import CheckpointError

_REMEDY = "The checkpoint is damaged, so download it again."


def check_hash_bounds(
    module: str, config: ModelConfig, rows: int, multipliers: list[int], sizes: list[int], offsets: list[int]
) -> None:
    largest_token = max(config.vocabulary - 1, config.ple.boundary_token)
    for multiplier in multipliers:
        if not 0 <= multiplier * max(largest_token, 1) < 2**63:
            raise CheckpointError(
                f"{module}.layer_multipliers holds {multiplier}, whose product with token {largest_token} "
                f"is negative in 64 bits. {_REMEDY}"
            )
    for head, (size, offset) in enumerate(zip(sizes, offsets, strict=True)):
        if size <= 0 or offset < 0 or offset + size > rows:
            raise CheckpointError(
                f"{module}.ngram_heads_vocab_sizes and ngram_heads_offsets give head {head} {size:,} rows "
                f"from row {offset:,}, which is not a part of the table's {rows:,} rows. {_REMEDY}"
            )
