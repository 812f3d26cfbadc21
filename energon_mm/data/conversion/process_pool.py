"""The worker processes of `convert` on one machine."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

from energon_mm.core.errors import DataError, explain_full_shared_memory

_MAX_DEFAULT_WORKER_COUNT = 16


class ProcessPool:
    def __init__(self, executor: ProcessPoolExecutor, worker_count: int) -> None:
        self._executor, self.worker_count = executor, worker_count

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
        """Yield the results in order, reading at most `worker_count` items ahead. No call outlives the generator."""
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self._executor.submit(function, item))
                if len(pending) > self.worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            raise DataError("a convert worker was killed; if memory ran out, lower --workers") from None
        finally:
            wait([future for future in pending if not future.cancel()])


@contextmanager
def open_process_pool(worker_count: int | None) -> Iterator[ProcessPool]:
    """Yield a pool of `worker_count` processes, or by default one for each core. They are forked on first use."""
    worker_count = worker_count or min(_MAX_DEFAULT_WORKER_COUNT, len(os.sched_getaffinity(0)))
    with explain_full_shared_memory():
        executor = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker)
    with executor:
        yield ProcessPool(executor, worker_count)


def _initialize_worker() -> None:
    """Make this worker exit on SIGINT, and with its parent. It would block forever if the parent were killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_after_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()
