"""The long-lived process: watches, a queue of keys, and metrics."""
