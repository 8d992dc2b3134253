"""The law of an optimizer's weights at each step, from a recursion for their mean and covariance."""
