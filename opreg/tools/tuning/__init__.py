"""Choosing kernels by measured time: `bench`, `tune` and `exhaustive_search`."""
