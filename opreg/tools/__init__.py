"""Seeing what ran, comparing backends, and tuning."""
