"""Weights and tables on torch's meta device, whose tensors have only shapes."""

from concurrent.futures import Future

import torch
from torch import Tensor

from flashover.kernels.kernel_set import Kernels
from flashover.offload.expert_files import ExpertFiles
from flashover.offload.expert_store import ExpertStore
from flashover.offload.mailbox import Mailbox
from flashover.offload.table import HostTables
from flashover.plan.types import ExpertSplit, Plan, TableSplit
from flashover.spec.census import Census
from flashover.spec.dense import Form
from flashover.spec.shapes import EMBEDDING, HEAD, dense_shapes, expert_shapes, mtp_shapes, ple_table
from flashover.weights.packed import Packed
from flashover.weights.source import ExpertRun, Piece, Projection, cut
from flashover.weights.stepped import Stepped
from flashover.wire.ple import FileTable, Hashing

META = torch.device("meta")


class ShapeWeights:
    """A `WeightSource` that reads nothing."""

    device = META

    def __init__(self, census: Census) -> None:
        self._census, config = census, census.config
        self._shapes = {HEAD: (config.vocabulary, config.hidden)} | dense_shapes(config) | mtp_shapes(config)

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        return torch.empty(self._shapes[name], dtype=dtype, device=META)

    def piece(self, name: str, dtype: torch.dtype, axis: int, which: range) -> Tensor:
        return cut(self.tensor(name, dtype), axis, which)

    def stepped(self, piece: Piece, form: Form, dtype: torch.dtype) -> Stepped:
        rows, columns = self._shapes[piece.name]
        return cut(Stepped.empty(form, rows, columns, dtype, META), piece.axis, piece.which)

    def experts(self, layer: int, projection: Projection, which: range) -> Packed:
        shape = len(which), *expert_shapes(self._census.config)[projection]
        return Packed.empty(self._census.formats_of(layer).of(projection), shape, torch.float32, META)

    def expect(self, order: list[Piece | ExpertRun]) -> None:
        pass

    def fill_table(self, name: str, rows: Tensor, first: int = 0) -> float:
        return 1.0


def shape_tables(census: Census, plan: Plan) -> HostTables:
    """Tables without rows. One that the plan leaves partly in files gets a mailbox, since that takes other kernels."""
    tables = HostTables(META)
    tables.create(EMBEDDING, census.embedding, TableSplit(census.embedding.rows, 0, 0))
    for layer, shape in census.ple_tables.items():
        table = tables.create(ple_table(layer), shape, TableSplit(shape.rows, 0, 0))
        if plan.tables[layer].file:
            hashing = Hashing([], [1] * census.config.ple.heads, [], 0)
            table.attach(
                Mailbox(FileTable(0, shape.row_bytes, 0, plan.capacity.step_tokens, hashing, []), META, Future())
            )
    return tables


def shape_store(census: Census, held: range, kernels: Kernels, dtype: torch.dtype) -> ExpertStore:
    """A store without memory. It has one expert of each layer in files, since that takes a further kernel."""
    layers = range(census.config.layers)
    split = ExpertSplit(len(layers) * len(held), pinned=0)
    store = ExpertStore(census, layers, held, split, kernels.arrange_experts, dtype, META)
    store.files = ExpertFiles(layers, held, len(held) - 1, store.origin)
    return store
