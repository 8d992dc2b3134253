"""First-passage times."""
