import gc
import weakref

import pytest
import torch

from flashover.kernels.graphs import Graphs, collector_paused


class Cycle:
    def __init__(self):
        self.itself = self


def churn():
    """Make enough objects to set off the collector."""
    return [Cycle() for _ in range(10 * gc.get_threshold()[0])]


def test_the_collector_waits_and_then_is_as_it_was():
    with pytest.raises(KeyError), collector_paused():
        garbage = weakref.ref(Cycle())
        with collector_paused():
            pass
        churn()
        assert garbage() is not None
        raise KeyError
    churn()
    assert garbage() is None


@pytest.mark.gpu
def test_garbage_that_waits_for_the_device_does_not_spoil_a_capture():
    graphs, count, freed = Graphs(), torch.zeros(1, device="cuda"), []

    def free():
        torch.cuda.synchronize()
        freed.append(True)

    def work():
        count.add_(1)
        weakref.finalize(Cycle(), free)
        churn()
        count.add_(1)

    graphs.capture(work)
    graphs.run(work)
    gc.collect()
    assert (count.item(), len(freed)) == (4, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("spoils", [False, True])
def test_a_capture_that_fails_gives_its_own_error_and_leaves_the_device_usable(spoils):
    graphs, count = Graphs(), torch.zeros(1, device="cuda")

    def work():
        count.add_(1)
        if torch.cuda.is_current_stream_capturing():
            if spoils:
                with pytest.raises(RuntimeError):
                    count.item()
            raise torch.OutOfMemoryError("the cause")

    with pytest.raises(torch.OutOfMemoryError, match="the cause"):
        graphs.capture(work)
    torch.cuda.synchronize()
    assert (count.item(), len(graphs)) == (1, 0)
    Graphs().capture(count.zero_)  # after a spoiled capture, torch draws no random numbers until another has ended
