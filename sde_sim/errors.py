"""The exceptions and warnings of the package."""


class InputError(ValueError):
    """The request cannot be served as given. The message says why, and what to change."""


class TooFewSamplesError(InputError):
    """A run is too short to support the estimate asked of it."""


class CurvatureWarning(UserWarning):
    """Negative curvature was changed by the policy that `negative=` selects."""
