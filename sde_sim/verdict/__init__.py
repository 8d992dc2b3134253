"""Whether a run matches a law. Start at `compare.py`."""
