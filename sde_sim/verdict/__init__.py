"""Whether a run matches a law."""
