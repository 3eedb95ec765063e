"""Pure functions that make manifests. They use no client, clock or randomness."""
