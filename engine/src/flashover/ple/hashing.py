"""The rows that a prompt will need, worked out ahead of the device."""

import numpy as np

from flashover.ple.mapped import Ids
from flashover.wire.ple import Hashing


def row_ids(hashing: Hashing, tokens: Ids) -> Ids:
    """Return [tokens, heads] for tokens that start a sequence. An n-gram does not reach back past a boundary."""
    mixed, earlier, hashes = tokens * hashing.multipliers[0], tokens, []
    ended = np.zeros(len(tokens), bool)
    for multiplier in hashing.multipliers[1:]:
        earlier = np.concatenate(([hashing.boundary], earlier[:-1]))
        ended |= earlier == hashing.boundary
        mixed = mixed ^ np.where(ended, hashing.boundary, earlier) * multiplier
        hashes.append(mixed)
    return np.stack(hashes, 1).repeat(len(hashing.sizes) // len(hashes), 1) % hashing.sizes + hashing.offsets
