"""Pure arithmetic about memory and speed."""
