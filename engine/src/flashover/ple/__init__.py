"""The worker that serves a PLE table's file rows to the ranks of one node. It needs neither torch nor a GPU."""
