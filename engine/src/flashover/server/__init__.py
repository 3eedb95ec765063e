"""HTTP, chat templates and text."""
