"""`decide` turns what was observed into what should be, and `execute` sends the difference."""
