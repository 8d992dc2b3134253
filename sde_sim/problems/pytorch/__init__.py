"""PyTorch models as problems. Importing these modules imports torch."""
