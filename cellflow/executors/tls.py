"""TLS for a run's cluster: its key files, and a workaround for shared OpenSSL error state."""

import functools
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError

CERTIFICATE, KEY = "cert.pem", "key.pem"
_VALIDITY = timedelta(days=366)


def write_key_files(directory: Path) -> None:
    """Write a new private key and self-signed certificate, readable only by the owner.

    The certificate is backdated. Dask's `Security.temporary` is valid from the current second,
    so a node whose clock is behind rejects it.
    """
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    if directory.stat().st_mode & 0o077:
        raise CellflowError(
            f"the file system of {directory.parent} ignores permissions, so it cannot store the "
            "TLS key; choose an output directory on another file system"
        )
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=cellflow")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _VALIDITY)
        .not_valid_after(now + _VALIDITY)
    )
    pem = serialization.Encoding.PEM
    contents = {
        CERTIFICATE: certificate.sign(key, hashes.SHA256()).public_bytes(pem),
        KEY: key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    for file_name, data in contents.items():
        with os.fdopen(os.open(directory / file_name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as f:
            f.write(data)


def _clear_error_queue_on_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_method(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except ssl.SSLError:
            raise
        except OSError:
            # Raising an SSLError is the only way to clear the queue from Python.
            with suppress(ssl.SSLError):
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
            raise

    return call_method


class IsolatedSocket(ssl.SSLSocket):
    """Prevents one broken connection from failing the other connections of its thread.

    With OpenSSL 3.4 or newer, Python leaves a failed system call in the thread's OpenSSL error
    queue, and the next read on any socket raises it again (CPython gh-148594). Dask serves all
    connections from one thread, so one disconnecting worker would disconnect the driver.
    """

    do_handshake = _clear_error_queue_on_failure(ssl.SSLSocket.do_handshake)
    read = _clear_error_queue_on_failure(ssl.SSLSocket.read)
    send = _clear_error_queue_on_failure(ssl.SSLSocket.send)


@contextmanager
def isolate_tls_errors() -> Iterator[None]:
    """Use `IsolatedSocket` for the TLS connections that are opened in this context."""
    original_class = ssl.SSLContext.sslsocket_class
    ssl.SSLContext.sslsocket_class = IsolatedSocket
    try:
        yield
    finally:
        ssl.SSLContext.sslsocket_class = original_class
