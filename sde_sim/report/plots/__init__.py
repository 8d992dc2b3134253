"""Plots on Matplotlib axes. Matplotlib itself is imported when one is drawn."""
