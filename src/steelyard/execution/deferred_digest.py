"""Hash a large table in memory beside a sequential solver, on a core that would otherwise be idle."""

from collections.abc import Callable

from steelyard.data.threads import start_on_thread
from steelyard.execution.dataset import Dataset


class DeferredDigest:
    """Passes over `rows` validate them. They also hash them, unless `dataset` can take a pass of its own cheaply."""

    def __init__(self, dataset: Dataset) -> None:
        can_defer = dataset.table.in_memory and dataset.use_jit and not dataset.options.get("executor")
        self.rows = dataset.without_digest() if can_defer else dataset
        self._unhashed = None if self.rows is dataset else dataset
        self._wait: Callable[[], object] | None = None

    def start(self) -> None:
        """Start the pass, if it is still due."""
        if (dataset := self._unhashed) is not None:
            self._unhashed, self._wait = None, start_on_thread(lambda: dataset.counts)

    def wait(self) -> None:
        if self._wait is not None:
            self._wait()
            self._wait = None
