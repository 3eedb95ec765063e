"""Starts, watches and stops the processes."""
