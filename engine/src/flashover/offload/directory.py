"""The tables, on the device, that say where each of a rank's experts is and what it is worth to keep."""

from collections.abc import Sequence

import torch
from torch import Tensor

WAYS = 16  # berths among which a missing expert finds the one to take. More would not raise the hit rate
# How much of an expert's two averages of use is left after a step. Their sum predicts its next use best.
RECENT, LASTING = 0.9, 0.995
UNUSED = 1e-3  # added to that sum, so that the cost still orders experts that no step has used
NO_HOME = -1  # no record lies one unit before the origin, since they would overlap


class Directory:
    """An expert's number is `layer * lanes + its place among those held`, with layers counted from the stage's first.

    Two further numbers, `vacant` and `lent`, stand as the owners of berths that hold no expert.
    """

    def __init__(self, sizes: Sequence[int], held: range, berths: int, device: torch.device) -> None:
        """`sizes` has the bytes of a record of each layer. Berths take those sizes in turn, and fit no other."""
        self.sizes, self.held = sizes, held
        self.layers = layers = len(sizes)
        self.lanes = lanes = max(64, 1 << (len(held) - 1).bit_length())
        self.vacant, self.lent = layers * lanes, layers * lanes + 1
        count = self.lent + 1
        # By expert. One is missing from the card when its place is its home.
        self.places = torch.zeros(count, dtype=torch.int64, device=device)
        self.homes = torch.full_like(self.places, NO_HOME)
        self.recent, self.lasting = (torch.zeros(count, device=device) for _ in range(2))
        self.costs = torch.full_like(self.recent, torch.inf)  # of bringing it back; infinite if it has no home
        self.costs[self.vacant] = -1
        # By berth.
        self.berths = self.places.new_zeros(berths)  # its place
        self.owners = self.places.new_full((berths,), self.vacant)
        self.hand = self.places.new_zeros(1)  # misses so far, each of which looks at the next set of berths
        # By lane, for the layer that is running: where its expert was, and where the products are to read it.
        self.sources, self.targets = self.places.new_zeros(2, lanes)
        self.seekers = self.places.new_zeros(lanes)  # room for a kernel to list the lanes that miss
        # Of decode steps: tokens' choices of an expert, those that missed, and the distinct experts that were fetched.
        self.counts = self.places.new_zeros(3)
        self._sort_berths()

    def add_berths(self, places: Tensor) -> None:
        """They start as lent. Call it before any graph is captured."""
        self.berths = torch.cat((self.berths, places))
        self.owners = torch.cat((self.owners, torch.full_like(places, self.lent)))
        self._sort_berths()

    def size_of(self, berth: int) -> int:
        return self.sizes[berth % self.layers]

    def fitting(self, layer: int) -> Tensor:
        """Return the berths that a layer's experts can have."""
        return self.by_size[self.sizes[layer]]

    def _sort_berths(self) -> None:
        berths = range(len(self.owners))
        self.by_size = {
            size: self.owners.new_tensor([berth for berth in berths if self.size_of(berth) == size])
            for size in dict.fromkeys(self.sizes)
        }

    def of_layer(self, layer: int) -> slice:
        return slice(layer * self.lanes, (layer + 1) * self.lanes)

    def worth(self, experts: Tensor) -> Tensor:
        return (self.recent[experts] + self.lasting[experts] + UNUSED) * self.costs[experts]
