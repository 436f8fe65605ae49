"""Kernels that configuration files name."""


def doubled(ctx, x):
    return 2 * x
