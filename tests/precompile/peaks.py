"""The memory that a prefill's tensors take at once, counted on the meta device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flashover.wire.steps import Leg, Row


def storages(values):
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_meta]


class Peak(TorchDispatchMode):
    """Of the tensors that are made inside it."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, given = function(*args, **(kwargs or {})), storages((args, kwargs))
        for storage in storages(result):
            if not any(storage is each for each in given):
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage), None)
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


def prefill_peaks(lanes, tokens):
    """At the end of the longest context: one step, and a haul with the largest step that may come between its legs."""
    lane, layers, longest = lanes.prefill, len(lanes.stage.layers), lanes.capacity.max_model_len
    lanes.slots.longest = lambda rows: longest
    with Peak() as step:
        lane.run([Row(0, tokens)], lane.new_streams(tokens), longest)
    with Peak() as haul:
        lane.run_leg(Leg(tokens, 0, 1, False, [Row(0, tokens, sample=False)]))
        lane.run([Row(1, tokens // 2)], lane.new_streams(tokens // 2), longest)
        lane.run_leg(Leg(tokens, 1, layers, True))
    return {"step": step.bytes, "haul": haul.bytes, "left": sum(haul.alive.values())}
