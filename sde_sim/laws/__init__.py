"""Gaussian distributions and linear SDEs, with all that is known of them in closed form.

A "law" is a probability distribution. A "mode" is one of the independent coordinates of a diagonal law or process.
"""
