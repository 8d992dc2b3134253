"""Turning a user's Python function into straight-line arithmetic, and that into machine code across many paths.

*Tracing* calls the function once, on symbols in place of numbers (`symbols.py`). The symbols record each operation,
and the record is a `Program` (`program.py`). Whatever does not involve a symbol is worked out by Python itself, so
constants mean what they mean there. A program runs on NumPy arrays, on torch tensors, on other symbols, or as machine
code (`machine_code.py`). A function that cannot be traced may still be compiled by Numba (`untraced.py`).
"""
