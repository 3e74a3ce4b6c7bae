"""A Dask scheduler in the driver's process that requires the run's TLS key."""

import ipaddress
import resource
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from distributed import Scheduler, Security, SpecCluster

from cellflow.errors import CellflowError
from cellflow.executors.tls import CERTIFICATE, KEY, write_key_files
from cellflow.executors.worker_process import LOOPBACK


@contextmanager
def start_scheduler(
    *, host: str | None = None, interface: str | None = None, key_parent: Path | None = None
) -> Iterator[tuple[SpecCluster, Path]]:
    """Yield a cluster without workers, and its key directory, which is inside `key_parent`.

    It listens on `interface` or `host`, and by default on `find_routable_host()`. Without TLS,
    any user of a shared node could run code on the workers.
    """
    # Each worker keeps connections open, and the default soft limit is 1,024 descriptors.
    with suppress(ValueError, OSError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    address = {"interface": interface} if interface else {"host": host or find_routable_host()}
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(None, "cellflow-", key_parent, True)
        key_directory = Path(stack.enter_context(temporary))
        write_key_files(key_directory)
        paths = {"cert": str(key_directory / CERTIFICATE), "key": str(key_directory / KEY)}
        roles = "client", "scheduler", "worker"
        files = {f"tls_{role}_{kind}": path for role in roles for kind, path in paths.items()}
        security = Security(require_encryption=True, tls_ca_file=paths["cert"], **files)
        options = {**address, "port": 0, "protocol": "tls", "security": security}
        options |= {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
        try:
            scheduler = {"cls": Scheduler, "options": options}
            cluster = SpecCluster(scheduler=scheduler, security=security, silence_logs=None)
        except (RuntimeError, ValueError, OSError) as error:
            [(key, value)] = address.items()
            cause: BaseException = error
            while cause.__cause__:  # Dask wraps the socket's error twice
                cause = cause.__cause__
            raise CellflowError(f"cannot listen on {key} {value}: {cause}") from None
        yield stack.enter_context(cluster), key_directory


def find_routable_host() -> str:
    """Return an address of this node that other nodes can reach, or loopback if it has none.

    Many distributions resolve the host name to 127.x. Then the address comes from an interface,
    preferably the one with the default route.
    """
    with suppress(OSError):
        if _is_routable(socket.gethostbyname(socket.gethostname())):
            return socket.gethostname()
    default_interfaces = []
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        default_interfaces = [route[0] for route in routes if route[1] == "00000000"]
    states, addresses = psutil.net_if_stats(), psutil.net_if_addrs()
    candidates = (
        address.address
        for name in (*default_interfaces, *addresses)
        for address in addresses.get(name, ())
        if address.family == socket.AF_INET and name in states and states[name].isup
    )
    return next(filter(_is_routable, candidates), LOOPBACK)


def _is_routable(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local)
