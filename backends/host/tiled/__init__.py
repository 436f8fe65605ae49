"""Products, convolutions and pools in float32 whose code is generated once for all sizes.

The library compiles a primitive for each shape, which takes longer than a small layer runs.
"""
