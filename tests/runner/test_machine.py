import pytest
import torch

from flashover.runner.machine import choose_device, host_memory_available
from flashover.spec.errors import SettingsError

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\nHugePages_Total: 0\n"}
V2, V1 = "sys/fs/cgroup/", "sys/fs/cgroup/memory/"


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, 8000 * 1024),
        ({V2 + "memory.max": "max\n"}, 8000 * 1024),
        ({V2 + "memory.max": "5000\n", V2 + "memory.stat": "anon 1000\nfile 3000\nshmem 500\n"}, 3500),
        ({V1 + "memory.limit_in_bytes": "5000\n", V1 + "memory.stat": "cache 3000\nrss 1000\n"}, 4000),
        ({V1 + "memory.limit_in_bytes": "9223372036854771712\n"}, 8000 * 1024),
    ],
)
def test_host_memory_stays_within_the_containers_limit(tmp_path, files, expected):
    for name, text in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory_available(tmp_path) == expected


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(SettingsError, match=f"sees {torch.cuda.device_count()} GPUs"):
        choose_device("cuda:99")


def test_ranks_take_like_cards_together_unless_one_is_named(monkeypatch):
    names = ["V100", "RTX 8000", "V100", "RTX 8000"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    assert [choose_device("auto", card).index for card in range(4)] == [0, 2, 1, 3]
    assert choose_device("cuda:1").index == 1
    with pytest.raises(SettingsError, match="sees 4 GPUs"):
        choose_device("cuda", 4)
