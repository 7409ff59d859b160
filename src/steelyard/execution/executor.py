"""Map a task over the partitions of a table: inline, on the thread pool or on an executor."""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any
lazy from concurrent.futures import BrokenExecutor
lazy from importlib import metadata

from steelyard.data.progress import track_progress
from steelyard.data.table import MAX_BINARY_BLOCK_ROWS, DecodedPartition, Partition
from steelyard.data.threads import get_cpu_count, map_in_order, map_on_threads, map_on_threads_if_many
from steelyard.errors import InputError
from steelyard.execution.blas import single_threaded_blas
from steelyard.i18n import _
lazy from steelyard.execution.pickling import pickle_task

_MAX_PENDING_TASKS = 1024  # on an executor, whose number of workers is unknown
_MAX_SHORT_PASS_ROWS = 2 * MAX_BINARY_BLOCK_ROWS  # Such a pass needs no prompt cancellation.
_MAX_PENDING_ROWS = 1 << 20  # when tasks or their results contain rows
_MAX_STREAMED_PARTITION_ROWS = 2 * MAX_BINARY_BLOCK_ROWS  # as in the largest block of a table in memory


def map_partitions[Output](
    task: Callable[[Partition], Output],
    partitions: Sequence[Partition],
    executor: Any = None,
    *,
    streaming: bool = False,
) -> Iterator[Output]:
    """Yield the result of `task` for each partition, in order.

    Set `streaming` if a result is as large as its partition. Few results are then buffered, and a large partition
    may be split, yielding several results.
    """
    row_count = partitions[-1].start + partitions[-1].row_count if partitions else 0
    if executor is not None:
        executor = _resolve_executor(executor)
    needs_splitting = streaming and row_count > _MAX_STREAMED_PARTITION_ROWS
    if executor is None and len(partitions) == 1 and not needs_splitting:
        with single_threaded_blas(row_count):
            result = task(partitions[0])
        yield result
        return
    description = _("Working through {rows} rows", rows=f"{row_count:,}")
    with single_threaded_blas():
        if executor is not None:
            results = track_progress(
                _map_on_executor(task, partitions, executor, streaming), len(partitions), description
            )
        elif streaming:
            small_partitions = _split_large_partitions(track_progress(partitions, len(partitions), description))
            results = map_on_threads(task, small_partitions, max_pending=2 * get_cpu_count())
        else:
            is_short = row_count <= _MAX_SHORT_PASS_ROWS
            outputs = (map_on_threads_if_many if is_short else map_on_threads)(task, partitions)
            results = track_progress(outputs, len(partitions), description)
        with closing(results):
            yield from results


def _resolve_executor(executor: Any) -> Any:
    """Return an object with `submit`, or None after shutdown, so that a result's lazy fields are computed locally."""
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise InputError(
            _(
                "executor must be a concurrent.futures.Executor or a Dask client, not {type}.",
                type=type(executor).__name__,
            )
        )
    try:
        executor.submit(int)  # Executors reveal a shutdown only by rejecting a task.
    except BrokenExecutor:
        pass  # The first real task reports this.
    except Exception as error:
        if isinstance(error, RuntimeError) or type(error).__name__ == "ClosedClientError":
            return None
        raise
    return executor


def _split_large_partitions(partitions: Iterable[Partition]) -> Iterator[Partition]:
    """Split large partitions into their blocks. A Parquet row group can have any number of rows."""
    for partition in partitions:
        if partition.row_count <= _MAX_STREAMED_PARTITION_ROWS:
            yield partition
            continue
        start = partition.start
        for block in partition.read_blocks():
            yield DecodedPartition(start, len(block), [block])
            start += len(block)


@cache
def _get_version() -> str:
    return metadata.version("steelyard")


def _run_pickled_task(client_version: str, pickled_task: bytes, pickled_partition: bytes) -> bytes:
    """Run on a worker. Dask's own serialisation yields unaligned arrays, which NumPy sums in a different order."""
    if client_version != _get_version():
        raise InputError(
            _(
                "A worker has steelyard {worker_version}, but the client has {client_version}. "
                "Install the same version on every worker.",
                worker_version=_get_version(),
                client_version=client_version,
            )
        )
    task = pickle.loads(pickled_task)
    partition: Partition = pickle.loads(pickled_partition)
    with single_threaded_blas(partition.row_count):
        return pickle.dumps(task(partition))


def _map_on_executor[Output](
    task: Callable[[Partition], Output], partitions: Sequence[Partition], executor: Any, streaming: bool
) -> Generator[Output]:
    submit = partial(executor.submit, _run_pickled_task, _get_version(), pickle_task(task))
    max_pending = _MAX_PENDING_TASKS
    workers_read_source = all(getattr(partition, "portable", False) for partition in partitions)
    if streaming or not workers_read_source:
        max_partition_rows = max((partition.row_count for partition in partitions), default=1)
        max_pending = max(2, _MAX_PENDING_ROWS // max_partition_rows)
    try:
        with closing(map_in_order(submit, map(pickle.dumps, partitions), max_pending)) as results:
            yield from map(pickle.loads, results)
    except Exception as error:
        if isinstance(error, BrokenExecutor) or type(error).__module__.startswith("distributed."):
            raise InputError(
                _(
                    "The workers could not finish ({reason}). Check that they are running, have enough memory, and "
                    "have this version of steelyard.",
                    reason=type(error).__name__,
                )
            ) from error
        raise
