"""A broad benchmark against the fastest peers. `python benchmarks/breadth --help` describes it."""
