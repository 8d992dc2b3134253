"""Verdicts and bounds."""
