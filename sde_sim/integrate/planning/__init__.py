"""Choosing the step, the lengths and any shortcut of a run."""
