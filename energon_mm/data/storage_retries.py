"""Retrying the reads of an object store through throttling, resets and outages.

The Multi-Storage Client's own retries cover neither a refused connection, nor status 500, 502 or 504, nor a request
for metadata, and they have no time limit.
"""

import errno
import logging
import random
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from http.client import HTTPException

from multistorageclient.types import RetryableError, RetryConfig

from energon_mm.core.errors import DataError, get_first_line
from energon_mm.data.storage_internals import wrap_storage_reads

#: It is under Megatron's timeout of 10 minutes for collectives, so the error that ends a job names the object.
MAX_OUTAGE_SECONDS = 300
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.25, 8
_WARNING_INTERVAL_SECONDS = 30
_TRANSIENT_TYPES = (RetryableError, ConnectionError, TimeoutError, HTTPException, socket.gaierror, ssl.SSLEOFError)
#: Types of the optional S3 libraries, whose errors do not keep their causes.
_TRANSIENT_TYPE_NAMES = {
    "botocore.exceptions.ConnectionClosedError",
    "botocore.exceptions.ConnectionError",
    "s3transfer.exceptions.RetriesExceededError",
}
_TRANSIENT_ERRNOS = {errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL}
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}

_logger = logging.getLogger(__name__)
# Workers have seeded generators, which would make them all retry at the same moment.
_jitter = random.SystemRandom()


def install_storage_retries() -> None:
    """Retry the reads of every `EPath` in this process and its forks."""
    wrap_storage_reads(run_with_retries)


def run_with_retries(
    request: Callable[[], object], get_url: Callable[[], str], get_user_settings: Callable[[], RetryConfig | None]
) -> object:
    start_time, next_warning_seconds, attempt = time.monotonic(), 0.0, 0
    while True:
        attempt += 1
        try:
            return request()
        except Exception as error:
            if not is_transient_error(error):
                raise
            seconds, cause = time.monotonic() - start_time, get_first_line(error)
            if (delay := _compute_delay(attempt, seconds, get_user_settings())) is None:
                raise DataError(
                    f"cannot access {get_url()} after {attempt} attempts in {seconds:.0f} s ({cause}); check the "
                    "object store, or allow more attempts under `retry` in its Multi-Storage Client profile"
                ) from error
        if seconds >= next_warning_seconds:
            _logger.warning("retrying %s, which has failed for %.0f s: %s", get_url(), seconds, cause)
            next_warning_seconds = seconds + _WARNING_INTERVAL_SECONDS
        time.sleep(delay)


def _compute_delay(attempt: int, elapsed_seconds: float, settings: RetryConfig | None) -> float | None:
    """Return the seconds to wait after the failure of `attempt`, which counts from 1, or None at the limit."""
    if settings is not None:
        if attempt >= settings.attempts:
            return None
        return settings.delay * settings.backoff_multiplier ** (attempt - 1) * _jitter.uniform(1, 1.25)
    if elapsed_seconds >= MAX_OUTAGE_SECONDS:
        return None
    return min(_FIRST_DELAY_SECONDS * 2 ** (attempt - 1), _MAX_DELAY_SECONDS) * _jitter.uniform(0.5, 1)


def is_transient_error(error: BaseException) -> bool:
    """Return whether the request that raised `error` may succeed if it is repeated."""
    for cause in _iter_causes(error):
        is_permanent = isinstance(cause, FileNotFoundError | PermissionError | DataError)
        if is_permanent or "CERTIFICATE_VERIFY_FAILED" in str(cause):
            return False
        if any(f"{base.__module__}.{base.__name__}" in _TRANSIENT_TYPE_NAMES for base in type(cause).__mro__):
            return True
        if isinstance(cause, _TRANSIENT_TYPES) or getattr(cause, "errno", None) in _TRANSIENT_ERRNOS:
            return True
        if isinstance(response := getattr(cause, "response", None), dict):  # A `ClientError` of botocore.
            # S3 reports an idle connection with status 400.
            is_timeout = response.get("Error", {}).get("Code") == "RequestTimeout"
            return is_timeout or response.get("ResponseMetadata", {}).get("HTTPStatusCode") in _TRANSIENT_STATUSES
    return False


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
