import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from distributed import Security

from cellflow.executors.tls import CERTIFICATE, isolate_tls_errors, write_key_files


def connect_socket_pair(security):
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_context = security.get_connection_args("client")["ssl_context"]
    client, server = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(server_context.wrap_socket, server, server_side=True)
        return client_context.wrap_socket(client), accepted.result()


def test_broken_connection_does_not_affect_others():
    """This can fail only with OpenSSL 3.4 or newer."""
    security = Security.temporary()
    with isolate_tls_errors():
        broken, broken_peer = connect_socket_pair(security)
        healthy, healthy_peer = connect_socket_pair(security)
    with broken, healthy, healthy_peer:
        healthy.setblocking(False)
        with suppress(ssl.SSLWantReadError):
            healthy.recv(1)  # consumes the session tickets, which would clear the error queue
        broken_peer.close()
        with pytest.raises(OSError):
            broken.send(b"x")
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
    assert ssl.SSLContext.sslsocket_class is ssl.SSLSocket


def test_certificate_is_valid_on_node_with_slow_clock(tmp_path):
    tmp_path.chmod(0o700)
    write_key_files(tmp_path)
    certificate = x509.load_pem_x509_certificate((tmp_path / CERTIFICATE).read_bytes())
    assert certificate.not_valid_before_utc < datetime.now(UTC) - timedelta(days=1)
