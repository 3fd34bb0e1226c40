"""Milepost measured beside its peers: `python -m benchmarks --help`.

Each *section* is a module whose `measure(settings, samples)` adds its figures to the samples.
`__main__` runs them, `targets` judges them, and `report` and `chart` present them.
docs/reference/performance.md has the results and the method.
"""
