"""Speed against peers. Each module with a `measure()` that yields rows is a suite."""
