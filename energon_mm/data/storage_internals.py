"""Every use of the Multi-Storage Client's private API. tests/data/test_storage_faults.py fails if one changes."""

from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import Any

from multistorageclient.client.single import SingleStorageClient
from multistorageclient.types import RetryConfig

#: Runs a request. It also takes the object's URL, and the `retry` settings of its profile if the user wrote any.
type RequestRunner = Callable[[Callable[[], object], Callable[[], str], Callable[[], RetryConfig | None]], object]

# Every read of an `EPath` ends in one of these. Each is idempotent, and takes the path first.
_READ_METHODS = {
    "read": "path",
    "info": "path",
    "is_file": "path",
    "download_file": "remote_path",
    "glob": "pattern",
}


def wrap_storage_reads(run_request: RequestRunner) -> None:
    """Send every client's reads through `run_request`, in place of the client's own retry loop."""
    for name, path_parameter in _READ_METHODS.items():
        method = unwrap(getattr(SingleStorageClient, name))
        setattr(SingleStorageClient, name, _wrap_method(method, path_parameter, run_request))


def _wrap_method(
    method: Callable[..., object], path_parameter: str, run_request: RequestRunner
) -> Callable[..., object]:
    @wraps(method)
    def call_method(client: SingleStorageClient, *arguments: Any, **options: Any) -> object:
        path = arguments[0] if arguments else options[path_parameter]
        return run_request(
            lambda: method(client, *arguments, **options),
            lambda: f"msc://{client.profile}/{path.lstrip('/')}",
            lambda: _get_explicit_retry_config(client),
        )

    return call_method


def _get_explicit_retry_config(client: SingleStorageClient) -> RetryConfig | None:
    """The client's own attribute has the library's defaults if the profile has no `retry` section."""
    profiles = (getattr(client._config, "_config_dict", None) or {}).get("profiles", {})
    return client._retry_config if profiles.get(client.profile, {}).get("retry") else None
