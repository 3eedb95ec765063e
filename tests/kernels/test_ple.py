import pytest
import torch

from flashover.kernels.graphs import collector_paused
from flashover.kernels.operands import NgramHash, PleWeights
from flashover.offload.table import HostTable, HostTables
from flashover.spec.errors import EngineError
from flashover.spec.formats import TableShape
from tests.kernels.cases import CONFIG, DEVICE, TWINS, assert_close, make_batch, randn
from tests.tables import move

C = CONFIG.ple
RUNS = [(0, 14), (1, 1), (40, 1), (7, 20)]
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
SIZES = [1009 + 2 * head for head in range(C.heads)]
OFFSETS = [sum(SIZES[:head]) for head in range(C.heads)]
HASHING = NgramHash(*(torch.tensor(x, device=DEVICE) for x in (MULTIPLIERS, SIZES, OFFSETS)), C.boundary_token)


def refill(table, scale=0.5):
    def fill(rows):
        rows.view(getattr(torch, table.shape.dtype)).copy_(torch.randn(table.shape.rows, table.shape.width))
        return scale

    table.load(fill)
    return table


def random_table(stored="float8_e4m3fn", rows=None, width=C.row_width):
    return refill(HostTable(TableShape(rows or sum(SIZES), width, stored), DEVICE))


def batch_with_boundaries():
    batch, _ = make_batch(RUNS)
    batch.history.masked_fill_(torch.rand(batch.history.shape, device=DEVICE) < 0.3, C.boundary_token)
    return batch


@pytest.mark.parametrize("stored", ["float8_e4m3fn", "bfloat16", "float16", "float32"])
def test_gathering(kernels, dtype, stored):
    table, batch = random_table(stored), batch_with_boundaries()
    assert torch.equal(*(each.gather_ngrams(table, HASHING, batch, dtype) for each in (kernels, TWINS)))


def test_the_hash_is_that_of_exact_integers():
    table, (batch, _) = random_table("float32"), make_batch([(2, 1)])
    t2, t1, t0 = 248_319, 123_456, 248_046
    batch.history[0, :3] = torch.tensor([t2, t1, t0])
    two = t0 * MULTIPLIERS[0] ^ t1 * MULTIPLIERS[1]
    hashes = [two] * C.heads_per_ngram + [two ^ t2 * MULTIPLIERS[2]] * C.heads_per_ngram
    rows = [value % size + offset for value, size, offset in zip(hashes, SIZES, OFFSETS, strict=True)]
    found = TWINS.gather_ngrams(table, HASHING, batch, torch.float32)
    assert torch.equal(found[0].cpu(), table.rows[rows].view(torch.float32).flatten() * 0.5)


def test_embedding(kernels):
    table, (batch, _) = random_table("bfloat16", 200, CONFIG.hidden), make_batch(RUNS)
    batch.history.remainder_(200)
    assert torch.equal(*(each.embed(table, 3, batch) for each in (kernels, TWINS)))


@pytest.mark.slow
def test_gate_and_convolution(kernels, dtype):
    (batch, capacity), count, hidden = make_batch(RUNS), CONFIG.streams, CONFIG.hidden
    weights = PleWeights(1e-6, C.ngram, *(1 + randn(3, count, hidden, scale=0.3)), randn(C.taps, count * hidden))
    streams, ring = randn(len(batch.slots), count, hidden), randn(capacity.slots, 16, count * hidden, dtype=dtype)
    projected = randn(len(streams), (count + 1) * hidden, dtype=dtype)
    our_streams, our_ring = streams.clone(), ring.clone()
    kernels.add_ngrams(our_streams, projected, weights, our_ring, batch)
    TWINS.add_ngrams(streams, projected, weights, ring, batch)
    assert_close(our_streams, streams, dtype)
    assert_close(our_ring, ring, dtype)


@pytest.mark.gpu
def test_a_captured_gather_follows_a_reload_and_a_move(kernels):
    table, batch = random_table(), batch_with_boundaries()
    arguments = table, HASHING, batch, torch.float16
    before, address = kernels.gather_ngrams(*arguments), int(table.address)
    graph = torch.cuda.CUDAGraph()
    with collector_paused(), torch.cuda.graph(graph):
        out = kernels.gather_ngrams(*arguments)

    def replayed():
        graph.replay()
        assert torch.equal(out, TWINS.gather_ngrams(*arguments))
        return out.clone()

    assert torch.equal(replayed(), before)
    refill(table, scale=2.0)
    reloaded = replayed()
    assert int(table.address) == address
    assert not torch.equal(reloaded, before)
    move(table)
    assert int(table.address) != address
    assert torch.equal(replayed(), reloaded)
    refill(table)
    assert not torch.equal(replayed(), reloaded)


def test_a_moved_table_is_read_at_its_new_address(kernels):
    table, batch = random_table(), batch_with_boundaries()
    old, before = table.rows, kernels.gather_ngrams(table, HASHING, batch, torch.float32)
    move(table)
    old.zero_()
    assert torch.equal(kernels.gather_ngrams(table, HASHING, batch, torch.float32), before)


def test_two_tables_under_one_name_are_refused():
    tables, shape = HostTables(DEVICE), TableShape(4, 16, "float32")
    first = tables.create("ngrams", shape)
    with pytest.raises(EngineError, match="ngrams exists already"):
        tables.create("ngrams", shape)
    assert tables["ngrams"] is first
