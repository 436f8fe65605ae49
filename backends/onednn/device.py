"""The host, on the library's threads."""

from opreg.backends.host.reorder import ReorderingHost
from opreg.backends.onednn.library import dnnl
from opreg.backends.onednn.threads import library_threads
from opreg.codegen import Threads


class OneDnnHost(ReorderingHost):
    @property
    def threads(self) -> Threads:
        return library_threads()

    @property
    def thread_count(self) -> int:
        return dnnl.threads


DEVICE = OneDnnHost()
