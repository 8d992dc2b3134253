"""Choosing a run's step, its lengths and any shortcut, from how fast a linear chain relaxes."""
