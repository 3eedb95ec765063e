"""Work that is captured once as a CUDA graph and then replayed, or simply run where there are no graphs."""

from collections.abc import Callable
from typing import Any

import torch

Work = Callable[..., None]


class Graphs:
    """Work reads and writes only tensors that outlive it, so all the graphs can share the memory of their own."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Work, tuple[int, ...]], torch.cuda.CUDAGraph] = {}
        self._shared: tuple[Any, torch.cuda.Stream] | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, work: Work, *shape: int) -> None:
        """Capture the largest shapes first, so that the others fit in their memory."""
        pool, stream = self._shared = self._shared or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        graph = self._graphs[work, shape] = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(*shape)  # a trial run, since compiling cannot happen in a capture
            stream.synchronize()
            graph.capture_begin(pool, "thread_local")  # NCCL's watchdog thread goes on calling the driver
            work(*shape)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def run(self, work: Work, *shape: int) -> None:
        if self._graphs:
            self._graphs[work, shape].replay()
        else:
            work(*shape)
