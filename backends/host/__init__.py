"""Kernels that `cpu` and `onednn` share. Each registers them as its own, on its own threads."""
