"""Connect to a Dask cluster by its scheduler address."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

lazy import distributed

from steelyard.errors import InputError
from steelyard.i18n import _

_TIMEOUT_SECONDS = 15  # for the connection, and again for the first worker


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Executor]:
    """Yield an executor for the scheduler at `address`, once it has a worker."""
    try:
        client = distributed.Client(address, timeout=_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError:
        raise InputError(_('--scheduler requires Dask. Install it with: pip install "steelyard[dask]"')) from None
    except OSError, ValueError, AssertionError:
        raise InputError(
            _(
                "No Dask scheduler responds at {address}. Pass the address that the scheduler prints on startup.",
                address=address,
            )
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError(
                _("The scheduler has no workers. Start one with: dask worker {address}", address=address)
            ) from None
        yield client.get_executor(pure=False)
