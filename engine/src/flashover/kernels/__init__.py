"""Device code, and the plain-torch twins that define it."""
