"""The worker's reading, in this process."""

import os
import queue

import numpy as np
import pytest

from flashover.ple import service
from flashover.ple.hashing import row_ids
from flashover.ple.mapped import MappedRows
from flashover.spec.errors import CheckpointError
from flashover.wire.ple import Extent, FileTable, Hashing

HASHING = Hashing([23703573157769, 20109073645365, 8052911324071], [101, 103, 107, 109], [0, 101, 204, 311], 7)
ROWS = np.random.default_rng(0).integers(0, 256, (420, 160), np.uint8)


@pytest.fixture
def table(tmp_path):
    """Rows from 20 on, at odd places in two files, one of which holds two shards out of order."""
    (tmp_path / "a").write_bytes(bytes(13) + ROWS[300:].tobytes() + ROWS[20:100].tobytes())
    (tmp_path / "b").write_bytes(bytes(4001) + ROWS[100:300].tobytes())
    places = ("a", 13 + 120 * 160, 80), ("b", 4001, 200), ("a", 13, 120)
    return FileTable(0, 160, 20, 1, HASHING, [Extent(str(tmp_path / name), *rest) for name, *rest in places])


@pytest.mark.parametrize("announce", [False, True])
def test_every_row_is_found(table, announce):
    ids = np.random.default_rng(1).permutation(np.arange(20, 420))
    assert MappedRows(table, []).read(ids, announce).tobytes() == ROWS[ids].tobytes()


def test_a_file_may_be_moved_while_it_is_read_but_not_written_to(table, tmp_path):
    rows, ids = MappedRows(table, []), np.arange(20, 420)
    moved = (tmp_path / "b").rename(tmp_path / "moved")
    assert rows.read(ids).tobytes() == ROWS[ids].tobytes()
    moved.write_bytes(bytes(moved.stat().st_size))
    os.utime(moved, (0, 0))  # the clock may not have ticked since the first write
    with pytest.raises(CheckpointError, match="/b was written to"):
        rows.read(ids)


def test_a_short_or_missing_file_is_named(table):
    os.truncate(table.extents[1].path, 5000)
    with pytest.raises(CheckpointError, match="/b was truncated"):
        MappedRows(table, [])
    os.unlink(table.extents[0].path)
    with pytest.raises(CheckpointError, match="/a cannot be read"):
        MappedRows(table, [])


def test_prefetching_in_pieces_reads_just_the_prompts_file_rows(table, monkeypatch):
    reads, tokens = queue.SimpleQueue(), np.random.default_rng(2).integers(0, 30, 600)
    monkeypatch.setattr(service, "_PREFETCH_PIECE", 100)
    monkeypatch.setattr(MappedRows, "read", lambda _, ids: reads.put(ids))
    service.TableService(table, [], lambda: None).prefetch(tokens)
    found, ids = np.concatenate([reads.get(timeout=30) for _ in range(6)]), row_ids(HASHING, tokens)
    assert sorted(found) == sorted(ids[ids >= 20])
