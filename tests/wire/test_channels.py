import tempfile
import tracemalloc
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from flashover.spec.errors import CheckpointError, EngineError
from flashover.spec.settings import Settings
from flashover.wire.channels import Inbox, Outbox
from flashover.wire.pictures import Pixels
from flashover.wire.requests import Abort, Load, Request, Submit, Update, Updates
from flashover.wire.startup import Failure, Ready, Start
from flashover.wire.steps import Admission, Limits, Row, Sampling, StepPlan, TokenScore


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's own paths are too long for a socket
        yield Path(name)


@pytest.mark.parametrize(
    "role, message",
    [
        ("runner", Start(Settings(dtype="float32", max_num_seqs=3), "demo", {"a": [23703573157769, 0.5, None]})),
        ("runner", StepPlan(4, [Row(0, 2, [7])], [Admission(0, [1, 2], 2, Sampling(seed=-(2**63)))])),
        ("scheduler", Submit([Request(1, [5, 6], 3, Sampling(logprobs=2), frozenset({9}), True)])),
        ("launcher", Ready(Limits(1, 2, 64, 128, 16), ["ready"])),
        ("client", Updates([Update(1, [5], [TokenScore(-0.5, [(5, -0.5), (6, -float("inf"))])], [], "stop")], Load())),
    ],
)
def test_a_message_arrives_as_it_was_sent(folder, role, message):
    with closing(Inbox(folder, role)) as inbox, closing(Outbox(folder, role)) as outbox:
        outbox.send(message)
        assert inbox.receive(30) == message
        assert inbox.receive(0) is None


def test_pixels_are_not_copied_when_they_arrive(folder):
    message = Pixels(b"digest", memoryview(bytes(range(256)) * 4096))
    with closing(Inbox(folder, "scheduler")) as inbox, closing(Outbox(folder, "scheduler")) as outbox:
        outbox.send(message)
        tracemalloc.start()
        try:
            arrived, (_, peak) = inbox.receive(30), tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert arrived == message and peak < len(message.data) // 4


def test_sends_neither_block_nor_drop_while_nobody_listens(folder):
    with closing(Outbox(folder, "scheduler")) as outbox:
        for number in range(20_000):
            outbox.send(Abort([number]))
        with closing(Inbox(folder, "scheduler")) as inbox:
            assert [inbox.receive(30).ids[0] for _ in range(20_000)] == list(range(20_000))


def test_an_inbox_refuses_a_message_meant_for_another_role(folder):
    with closing(Inbox(folder, "runner")) as inbox, closing(Outbox(folder, "runner")) as outbox:
        outbox.send(Abort([1]))
        with pytest.raises(msgspec.ValidationError):
            inbox.receive(30)


@pytest.mark.parametrize("kind, expected", [("CheckpointError", CheckpointError), ("SystemExit", EngineError)])
def test_a_failure_becomes_one_of_our_errors(kind, expected):
    error = Failure(kind, "why").error()
    assert (type(error), str(error)) == (expected, "why")
