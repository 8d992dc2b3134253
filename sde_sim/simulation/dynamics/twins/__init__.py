"""Two copies of a model, trained side by side."""
