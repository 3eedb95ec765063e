"""Times fixed workloads through the engine's own processes and scheduler, beside their rooflines."""
