"""Finding the experts that a layer lacks, and bringing them to the card."""

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import Routing
from flashover.offload.directory import LASTING, RECENT, WAYS, Directory
from flashover.offload.expert_files import ExpertFiles
from flashover.offload.records import bytes_at


def admit_experts(directory: Directory, layer: int, routing: Routing, batch: Batch) -> None:
    """Note which of a layer's experts the step uses, and give berths to those that are missing.

    Write each used expert's old place to `directory.sources` and its new one to `directory.targets`. All others get the
    origin, so that the rows that only fill a step up read zeros and cause no miss.

    A missing expert takes the berth that is worth least in one set of WAYS, if it is worth more itself. One that gets
    none is read where it lives, which is slower and gives the same result.
    """
    own, held = directory.of_layer(layer), directory.held
    chosen = routing.experts[batch.slots != batch.spare].flatten() - held.start
    uses = torch.bincount(chosen[(chosen >= 0) & (chosen < len(held))], minlength=directory.lanes)
    share = uses.float() / len(routing.experts)
    directory.recent[own] = RECENT * directory.recent[own] + (1 - RECENT) * share
    directory.lasting[own] = LASTING * directory.lasting[own] + (1 - LASTING) * share
    used, places = uses > 0, directory.places[own]
    missing = used & (places == directory.homes[own])
    directory.sources.copy_(places * used)
    if batch.decoding:
        directory.counts += torch.stack((uses.sum(), uses[missing].sum(), missing.sum()))

    fitting = directory.fitting(layer)
    sets, in_use = -(-len(fitting) // WAYS), used.nonzero()[:, 0] + own.start
    for turn, expert in enumerate((missing.nonzero()[:sets] + own.start).unbind()):
        berths = fitting[(int(directory.hand) + turn) % sets :: sets]
        owners = directory.owners[berths]
        least, way = directory.worth(owners).masked_fill(torch.isin(owners, in_use), torch.inf).min(0)
        if least < directory.worth(expert):
            directory.places[owners[way]] = directory.homes[owners[way]]
            directory.places[expert], directory.owners[berths[way]] = directory.berths[berths[way]], expert[0]
    directory.hand += missing.sum()
    directory.targets.copy_(places * used)


def await_records(files: ExpertFiles, layer: int, sources: Tensor) -> None:
    """Have those of a layer's `sources` that lie in the landing read from the files, and wait for them."""
    if (wanted := torch.isin(files.homes(layer), sources)).any():
        files.fetch(layer, wanted)


def move_records(origin: Tensor, sources: Tensor, targets: Tensor) -> None:
    """Copy the record at each source to its target, where the two differ. No such target is also a source."""
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        if source != target:
            bytes_at(origin, target).copy_(bytes_at(origin, source))
