"""The forecast of the whole loss: a trend from the run's log, plus noise that follows the learning rate.

`recorder.py` and `log_files.py` give a `TrainingLog` (`log.py`). `model.py` has the formula, `fit.py` fits it, and
`law.py` forecasts with it.
"""
