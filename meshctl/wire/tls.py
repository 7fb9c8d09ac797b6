"""A run's key: one self-signed certificate that both ends of every connection must hold."""

import asyncio.sslproto
import functools
import os
import ssl
from pathlib import Path

from meshctl import system

_SMALL_BUFFER = 4 << 10

_preloaded: dict[tuple[Path, bool], ssl.SSLContext] = {}


def new_key() -> bytes:
    """A private key and its certificate, as one PEM file."""
    import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "meshctl run")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # The key dies with its run. Dates would only let a wrong clock lock a host out.
        .not_valid_before(datetime.datetime(1970, 1, 2))
        .not_valid_after(datetime.datetime(9999, 1, 1))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(pem)


def preload(key: Path, content: bytes) -> None:
    """From now on, this process needs no file for `key`, and so no shared disk."""
    with os.fdopen(system.memory_file("key"), "wb", buffering=0) as copy:
        copy.write(content)
        for server in (False, True):
            _preloaded[key, server] = _load(Path(f"/proc/self/fd/{copy.fileno()}"), server)


def use_small_buffers() -> None:
    """For a process with many connections and short messages, but not for its forks.

    asyncio gives each connection 256 KiB.
    """
    protocol = asyncio.sslproto.SSLProtocol
    usual, protocol.max_size = protocol.max_size, _SMALL_BUFFER
    os.register_at_fork(after_in_child=lambda: setattr(protocol, "max_size", usual))


def context(key: Path, *, server: bool) -> ssl.SSLContext:
    return _preloaded.get((key, server)) or _load_once(key, server)


def _load(key: Path, server: bool) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(key)
    tls.load_verify_locations(key)
    if server:
        tls.num_tickets = 0
    return tls


_load_once = functools.lru_cache(maxsize=64)(_load)
