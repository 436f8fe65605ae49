"""The kernels of `backends/host`, on the library's threads."""

from opreg.backends.host import table
from opreg.backends.onednn.kernel import MODEL_DTYPES

table.register("onednn", MODEL_DTYPES)
