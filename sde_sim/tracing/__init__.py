"""Turning Python functions of one path into a program of array operations that runs on many paths at once.

*Tracing* calls a function on symbols in place of arrays (`symbols.py`, `array_functions.py`, `trace.py`). The symbols
record each operation, and the record is a `Program` (`program.py`). Whatever involves no symbol is worked out by Python
itself. An operation is recorded only if it is known to mean what it means in NumPy. Where a program cannot follow
Python, as where Python raises an error, it gives NaN.

What is called is a copy of the function (`namespace.py`), in which `math`, tables and the like accept symbols
(`stand_ins.py`). It may neither keep a state nor draw random numbers of its own (`randomness.py`).

A program runs on NumPy arrays, on torch tensors, on other symbols (`evaluation.py`), or as machine code (`loops.py`,
`machine_code.py`). `user_function.py` chooses among these for a user's function, and checks the choice against Python.
"""
