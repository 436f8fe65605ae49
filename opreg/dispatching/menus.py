"""The kernels of an op in the order of a search, worked out once and not for every shape."""

from collections import defaultdict

from opreg.dispatching.candidates import Entrant, grouped
from opreg.dispatching.scope import Scope
from opreg.kernel.definition import Kernel
from opreg.op.definition import Op


class Menu:
    """Get one by `scope.memo(Menu, op)`."""

    def __init__(self, scope: Scope, op: Op) -> None:
        self.kernels = scope.kernels(op)
        self.users = list(filter(scope.is_users, self.kernels))
        self.promoted = [kernel for kernel in self.users if kernel.priority > 0]
        self.denied_by = {
            name
            for name, entry in scope.config.settings.backends.items()
            if any(scope.means(denied, op) for denied in entry.deny)
        }
        self.backends_of: dict[str, set[str]] = defaultdict(set)  # by a kernel's name
        self._users = set(map(id, self.users))
        self._by_backend: dict[str, list[Kernel]] = defaultdict(list)
        for kernel in self.kernels:
            self.backends_of[kernel.name].add(kernel.backend)
            self._by_backend[kernel.backend].append(kernel)
        for kernels in self._by_backend.values():
            # A tie goes to the backend's own kernel, unless the user's has taken its name.
            shipped = {kernel.name for kernel in kernels if not self.is_users(kernel)}
            kernels.sort(key=lambda k: (-k.priority, k.name not in shipped, not self.is_users(k)))
        self.unpinned = {
            backend: grouped(Entrant(k, None, self.is_users(k)) for k in kernels)
            for backend, kernels in self._by_backend.items()
        }

    def on(self, backend: str) -> list[Kernel]:
        """Highest priority first."""
        return self._by_backend.get(backend, [])

    def is_users(self, kernel: Kernel) -> bool:
        return id(kernel) in self._users


def is_customised(scope: Scope) -> bool:
    """Whether any call might run a kernel that the user pinned or brought."""
    return bool(scope.config.rules) or scope.memo(has_users_kernels)


def has_users_kernels(scope: Scope) -> bool:
    return bool(scope.config.kernels) or any(map(scope.is_users, scope.catalog.kernels()))
