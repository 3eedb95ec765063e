import errno
import os
import resource
import shutil
import signal
import stat
from queue import SimpleQueue

import numpy as np
import pytest

from flashover.runner.prefix_files import PrefixFiles
from flashover.wire.copies import Entry, EraseEntry, Filed, ReadEntry, WriteEntry

OURS, THEIRS = "a" * 32, "b" * 32


class Store:
    def __init__(self, folder, identity=OURS, rank=0):
        self.cells = np.random.default_rng(0).integers(0, 256, (8, 64), np.uint8)
        self.files, self._answers = PrefixFiles(folder, identity, rank, self.cells), SimpleQueue()

    def do(self, order):
        self.files.begin(order, self._answers.put)
        return self._answers.get(timeout=60).ok

    def write(self, number, fill=0.0):
        return self.do(WriteEntry(entry(number), [3, 1], fill))

    def read(self, number):
        self.cells[4:] = 0
        return self.do(ReadEntry(entry(number).name, [6, 5]))

    def path(self, number):
        return next(self.files.folder.glob(f"{entry(number).name.hex()}.*"))


def entry(number):
    return Entry(bytes([number]) * 16, b"", [b"link" * 4] * 2)


def test_entries_come_back_in_the_order_of_their_use_and_only_their_owner_can_read_them(tmp_path):
    store = Store(tmp_path / "new")
    assert store.write(1) and store.write(2) and store.write(3)
    for number in 1, 2, 3:
        os.utime(store.path(number), (number, number))
    store.files.begin(EraseEntry(entry(2).name), print)
    assert store.write(4) and store.read(1) and (store.cells[[6, 5]] == store.cells[[3, 1]]).all()
    os.utime(store.path(4), (4, 4))
    assert Store(tmp_path / "new").files.scan() == [entry(3), entry(4), entry(1)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_a_file_that_is_cut_or_changed_anywhere_is_a_miss_and_harms_no_other(tmp_path):
    store = Store(tmp_path)
    assert store.write(1) and store.write(2)
    path, whole = store.path(1), store.path(1).read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at])  # as a kill leaves it
        assert store.files.scan() == [entry(2)] and not path.exists()
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        assert not store.read(1) and not path.exists()
    assert store.read(2)


@pytest.mark.parametrize("identity, rank, number", [(THEIRS, 0, 1), (OURS, 1, 1), (OURS, 0, 2)])
def test_a_file_of_another_model_rank_or_name_is_a_miss(tmp_path, identity, rank, number):
    store, other = Store(tmp_path / "ours"), Store(tmp_path / "theirs", identity, rank)
    assert store.write(1) and other.write(number)
    store.path(1).write_bytes(other.path(number).read_bytes())
    assert not store.read(1)


def test_a_full_disk_loses_only_the_entry_that_is_being_written(tmp_path):
    store, limits = Store(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert store.write(1)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    store.files._warned.add(errno.EFBIG)  # the log's file would be full too
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        written = store.write(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not written and len(list(store.files.folder.iterdir())) == 1
    assert store.write(3) and store.read(1)


def test_a_deleted_folder_comes_back_as_private_and_takes_no_entry_whose_run_is_gone(tmp_path):
    store, child = Store(tmp_path / "new"), Entry(bytes(16), entry(1).name, [b"link" * 4] * 2)
    assert store.write(1)
    shutil.rmtree(tmp_path / "new")
    store.files.begin(order := WriteEntry(child, [3, 1], 0.0), store._answers.put)
    assert store._answers.get(timeout=60) == Filed(child.name, ok=False, orphan=True)
    assert store.write(1) and store.do(order)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_each_kind_of_failure_gets_one_warning(tmp_path, caplog):
    store = Store(tmp_path)
    for number in 1, 2:
        assert not store.read(number) and store.write(number)
        store.path(number).write_bytes(b"damaged")
        assert not store.read(number)
    first, second = caplog.messages
    assert "No such file" in first and "is damaged" in second


def test_another_model_s_entries_count_towards_the_limit_and_a_user_s_files_stay(tmp_path):
    old = Store(tmp_path, THEIRS)
    for number in range(4):
        assert old.write(number)
        os.utime(old.path(number), (number, number))
    for folder in tmp_path, old.files.folder:
        (folder / "notes.0").write_bytes(bytes(9999))
    store = Store(tmp_path)
    store.files.share_with_strangers(4 * old.path(0).stat().st_size, 0.0)
    assert len(old.files.scan()) == 4
    assert store.write(9, fill=0.5)
    assert old.files.scan() == [entry(2), entry(3)] and len(list(tmp_path.rglob("notes.0"))) == 2
