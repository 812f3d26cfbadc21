"""Running a function over many items on a Ray cluster. Ray is optional, and is imported only on connection."""

import logging
import socket
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from energon_mm.core.errors import ConfigError, DataError, get_first_line

if TYPE_CHECKING:
    from ray import ObjectRef

_MAX_RETRIES = 3
_CONNECT_TIMEOUT_SECONDS = 10


class RayPool:
    """The workers of a connected cluster. `open_ray_pool` creates it."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
        """Yield `function(item)` for each item in order, with at most `worker_count` calls in progress.

        A call whose worker or node dies runs again, so `function` must be idempotent. It is pickled once, and its
        exceptions are raised here unchanged. Workers have their own working directory, so paths must be absolute.

        Raises:
            DataError: Ray could not complete a call.
        """
        import ray

        task = ray.remote(_call_function).options(max_retries=_MAX_RETRIES)  # type: ignore[var-annotated]
        function_reference = ray.put(function)
        pending: deque[ObjectRef[Result]] = deque()
        try:
            for item in items:
                if len(pending) == self.worker_count:
                    yield _get_result(pending.popleft())
                pending.append(task.remote(function_reference, item))
            while pending:
                yield _get_result(pending.popleft())
        finally:
            # The caller may now delete what the calls write to, so none may still be running.
            for reference in pending:
                ray.cancel(reference, force=True)
            if pending:
                ray.wait(list(pending), num_returns=len(pending), timeout=_CONNECT_TIMEOUT_SECONDS, fetch_local=False)


@contextmanager
def open_ray_pool(address: str, worker_count: int | None = None) -> Iterator[RayPool]:
    """Connect to the cluster at `address`, unless this process has a connection already.

    Ray prints notices, such as a worker's death, to standard output, so that is redirected to standard error until
    the context exits.

    Args:
        address: `HOST:PORT` of the head node, `ray://HOST:PORT`, or `auto`.
        worker_count: The number of concurrent calls. The default is the cluster's CPU count.

    Raises:
        ConfigError: Ray is not installed, or there is no usable cluster at `address`.
    """
    try:
        import ray
    except ModuleNotFoundError:
        raise ConfigError("--ray-address needs Ray; install energon-mm[ray]") from None
    with redirect_stdout(sys.stderr), ExitStack() as connection:
        try:
            if not ray.is_initialized():
                _require_listener(address)
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
                connection.callback(ray.shutdown)
        except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
            raise ConfigError(
                f"cannot connect to --ray-address {address}: {get_first_line(error)}; "
                "pass the HOST:PORT that `ray start --head` prints"
            ) from None
        # An autoscaling cluster may have no CPUs until a task is pending.
        yield RayPool(worker_count or max(1, int(ray.cluster_resources().get("CPU", 0))))


def _require_listener(address: str) -> None:
    """Raise `OSError` if the port in `address` is closed, which Ray reports only after minutes of retries."""
    with suppress(ValueError):  # Ray reports a malformed address.
        url = urlsplit(address if "//" in address else f"//{address}")
        if url.port is not None:
            socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()


def _call_function[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    return function(item)


def _get_result[Result](reference: ObjectRef[Result]) -> Result:
    import ray
    from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, WorkerCrashedError

    try:
        return ray.get(reference)
    except WorkerCrashedError, OutOfMemoryError:
        raise DataError(
            f"a Ray worker was killed in each of {_MAX_RETRIES + 1} attempts; if memory ran out, lower --workers"
        ) from None
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if not isinstance(cause, RayError | ImportError) and "Traceback" not in str(cause):
            raise cause from None
        raise DataError(
            f"a Ray task failed: {str(cause).strip().rpartition('\n')[2]}; "
            "check that the nodes are running, and that each has this release of energon-mm"
        ) from None
