"""PyTorch models as problems. Importing these modules imports torch.

Start at `problem`, which has minibatch gradients and Hessian-vector products. Its data come from `examples`, and
`gradients` samples their noise. `model_inspection` finds out how a model treats its batches, and `measurement` turns a
model into a quadratic.
"""
