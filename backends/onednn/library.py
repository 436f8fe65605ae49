"""Finding libdnnl and binding its C interface."""

import os
import threading
from contextlib import suppress
from enum import IntEnum
from importlib import metadata
from typing import Any

from cffi import FFI

from opreg import BackendUnavailableError, Declined, OpregError, OutOfMemoryError
from opreg.backends.onednn.openmp import OpenMpThreads, Threads

DISTRIBUTION = "onednn-cpu-gomp"

ffi = FFI()
ffi.cdef("""
typedef void *handle;
typedef const int64_t *dims;
typedef struct { int slot; handle memory; } argument;
typedef struct { int major, minor, patch; const char *hash; unsigned cpu_runtime; } version;

const version *dnnl_version(void);
int dnnl_engine_create(handle *, int kind, size_t index);
int dnnl_stream_create(handle *, handle engine, unsigned flags);
int dnnl_stream_destroy(handle);

int dnnl_memory_desc_create_with_strides(handle *, int rank, dims, int type, dims strides);
int dnnl_memory_desc_create_with_tag(handle *, int rank, dims, int type, int tag);
int dnnl_memory_desc_clone(handle *, handle);
int dnnl_memory_desc_equal(handle, handle);
size_t dnnl_memory_desc_get_size(handle);
int dnnl_memory_desc_destroy(handle);
int dnnl_memory_create(handle *, handle desc, handle engine, void *data);
int dnnl_memory_set_data_handle(handle, void *data);
int dnnl_memory_destroy(handle);

int dnnl_post_ops_create(handle *);
int dnnl_post_ops_append_binary(handle, int algorithm, handle operand);
int dnnl_post_ops_destroy(handle);
int dnnl_primitive_attr_create(handle *);
int dnnl_primitive_attr_set_scratchpad_mode(handle, int mode);
int dnnl_primitive_attr_set_post_ops(handle, handle post_ops);
int dnnl_primitive_attr_destroy(handle);

int dnnl_reorder_primitive_desc_create(handle *,
    handle src, handle src_engine, handle dst, handle dst_engine, handle attr);
int dnnl_convolution_forward_primitive_desc_create(handle *, handle engine, int propagation,
    int algorithm, handle src, handle weights, handle bias, handle dst,
    dims strides, dims gaps, dims before, dims after, handle attr);
int dnnl_deconvolution_forward_primitive_desc_create(handle *, handle engine, int propagation,
    int algorithm, handle src, handle weights, handle bias, handle dst,
    dims strides, dims gaps, dims before, dims after, handle attr);
int dnnl_pooling_forward_primitive_desc_create(handle *, handle engine, int propagation,
    int algorithm, handle src, handle dst,
    dims strides, dims kernel, dims gaps, dims before, dims after, handle attr);
int dnnl_batch_normalization_forward_primitive_desc_create(handle *, handle engine,
    int propagation, handle src, handle dst, float epsilon, unsigned flags, handle attr);
int dnnl_softmax_forward_primitive_desc_create(handle *, handle engine, int propagation,
    int algorithm, handle src, handle dst, int axis, handle attr);
int dnnl_matmul_primitive_desc_create(handle *, handle engine,
    handle src, handle weights, handle bias, handle dst, handle attr);
int dnnl_resampling_forward_primitive_desc_create(handle *, handle engine, int propagation,
    int algorithm, const float *factors, handle src, handle dst, handle attr);
int dnnl_concat_primitive_desc_create(handle *, handle engine,
    handle dst, int count, int axis, const handle *sources, handle attr);

int dnnl_primitive_desc_query(handle, int what, int index, void *result);
handle dnnl_primitive_desc_query_md(handle, int what, int index);
int dnnl_primitive_desc_destroy(handle);
int dnnl_primitive_create(handle *, handle desc);
int dnnl_primitive_execute(handle, handle stream, int count, const argument *);
int dnnl_primitive_destroy(handle);

int omp_get_max_threads(void);
int omp_get_num_threads(void);
int omp_get_thread_num(void);
void GOMP_parallel(void *function, void *data, unsigned threads, unsigned flags);
void GOMP_barrier(void);
""")

INFERENCE = 96
_CPU_ENGINE = 1
_SEQUENTIAL, _OPENMP, _TBB = 1, 2, 4
_OTHER_RUNTIMES = {0: "no CPU", 8: "a caller's thread pool", 512: "SYCL"}
_NEW_HANDLE = ffi.typeof("handle *")
_OUT_OF_MEMORY, _INVALID_ARGUMENTS, _UNIMPLEMENTED = 1, 2, 3


class Algorithm(IntEnum):
    CONVOLUTION = 0x1
    DECONVOLUTION = 0xA
    MAX_POOL = 0x1FF
    MEAN_WITH_PADDING = 0x2FF
    MEAN_WITHOUT_PADDING = 0x3FF
    ADD = 0x1FFF0
    MULTIPLY = 0x1FFF1
    NEAREST = 0x2FFF0
    LINEAR = 0x2FFF1
    SOFTMAX = 0x30000


class Slot(IntEnum):
    """The role of an argument of a primitive."""

    SRC = 1
    SRC_1 = 2
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    SCRATCHPAD = 80
    FIRST_OF_MANY = 1024
    FIRST_POST_OP = 32768 | SRC_1


class Refused(Declined):
    """The library has no implementation of a call. The message is the reason."""


class Library:
    """The one libdnnl of this process, once `load` has succeeded."""

    c: Any = None
    engine: Any
    path: str
    version: str
    openmp: Threads

    def __init__(self) -> None:
        # A child that is forked in the middle of a constructor finds the library's cache locked.
        self._creating = lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )

    @property
    def has_openmp(self) -> bool:
        return isinstance(self.openmp, OpenMpThreads)

    @property
    def threads(self) -> int:
        return self.openmp.granted()

    def load(self, path: str | None) -> None:
        with self._creating:
            if self.c is None:
                self._open(path or _installed_path())
        if path and os.path.realpath(path) != os.path.realpath(self.path):
            raise BackendUnavailableError(
                f"{self.path} is loaded already; set the option `library` before the first call"
            )

    def create(self, function: str, kind: str, *arguments: Any) -> Any:
        """Call a constructor. The object, of `kind`, is destroyed with its last reference."""
        result = ffi.new(_NEW_HANDLE)
        with self._creating:
            if status := getattr(self.c, f"dnnl_{function}")(result, *arguments):
                check(status, function)
            return ffi.gc(result[0], getattr(self.c, f"dnnl_{kind}_destroy"))

    def _open(self, path: str) -> None:
        try:
            # Never unloaded: at exit, its destructors are called in no particular order.
            c = ffi.dlopen(path, getattr(ffi, "RTLD_NODELETE", 0))
            found = c.dnnl_version()  # type: ignore[attr-defined]
        except (OSError, AttributeError) as error:
            remedy = "install libgomp (libgomp1)" if "libgomp" in str(error) else "check that path"
            raise BackendUnavailableError(f"cannot load {path}: {error}; {remedy}") from None
        self.path, self.version = path, f"{found.major}.{found.minor}.{found.patch}"
        if found.major != 3:
            raise BackendUnavailableError(f"expected oneDNN 3.x, got {self.version} in {path}")
        if found.cpu_runtime not in (_SEQUENTIAL, _OPENMP, _TBB):
            raise BackendUnavailableError(
                "expected a build of oneDNN for OpenMP, TBB or one thread, got one for "
                f"{_OTHER_RUNTIMES.get(found.cpu_runtime, 'an unknown runtime')} in {path}; "
                "unset the option `library`, or name another build"
            )
        self._start(c, OpenMpThreads(path) if hasattr(c, "GOMP_parallel") else Threads())

    def _start(self, c: Any, openmp: Threads) -> None:
        for name in dir(c):  # cffi binds a name under a lock, which a fork must not find held
            hasattr(c, name)
        engine = ffi.new(_NEW_HANDLE)
        check(c.dnnl_engine_create(engine, _CPU_ENGINE, 0), "engine_create")
        self.openmp = openmp
        self.engine, self.c = engine[0], c


def check(status: int, function: str) -> None:
    if status in (_INVALID_ARGUMENTS, _UNIMPLEMENTED):
        raise Refused(f"is refused by oneDNN (in {function})")
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"oneDNN ran out of memory in {function}")
    if status:
        raise OpregError(f"oneDNN failed in {function} with status {status}")


def _installed_path() -> str:
    """The wheel puts its library under the installation's prefix, where no loader looks."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.distribution(DISTRIBUTION).files or ():
            if file.name == "libdnnl.so.3":
                return os.path.normpath(str(file.locate()))
    raise BackendUnavailableError(
        f"no libdnnl was found; on Linux x86-64 run `pip install {DISTRIBUTION}==2023.2.0` "
        "(without --target), elsewhere set the option `library` to the path of a libdnnl 3.x"
    )


dnnl = Library()
