"""Seeing what ran, comparing backends, profiling and tuning."""
