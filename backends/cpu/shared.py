"""The kernels of `backends/host`, in every dtype."""

from opreg.backends.host import table
from opreg.dtypes import ALL

table.register("cpu", ALL)
