"""Checks a machine: its set-up, every kernel on every card, and a whole generation."""
