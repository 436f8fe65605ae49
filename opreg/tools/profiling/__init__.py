"""Where a model spends its time, and how near its kernels come to the limits of the machine."""
