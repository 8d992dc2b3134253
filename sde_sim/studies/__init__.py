"""Whole jobs, put together from the floors below."""
