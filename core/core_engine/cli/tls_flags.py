"""The flags with which the server speaks HTTPS."""

import logging
import ssl
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from core_engine.cli.engine_flags import spellings
from core_engine.contracts.errors import ConfigError

logger = logging.getLogger(__name__)


def add_tls_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("TLS")

    def flag(name: str, help: str, **options: Any) -> None:
        group.add_argument(*spellings(name), help=help, **options)

    flag("ssl_certfile", "Speak HTTPS with this certificate chain.", metavar="FILE")
    flag("ssl_keyfile", "Its private key, unless that is in the same file.", metavar="FILE")
    flag("ssl_ca_certs", "The authorities of clients' certificates.", metavar="FILE")
    flag("ssl_cert_reqs", "A client's certificate is 1 optional or 2 required.", type=int, choices=(0, 1, 2), default=0)
    flag("ssl_ciphers", "OpenSSL's list of ciphers, for TLS 1.2.", metavar="LIST")


def tls_context(args: Namespace) -> ssl.SSLContext | None:
    if args.ssl_certfile is None:
        for name in ("keyfile", "ca_certs", "cert_reqs", "ciphers"):
            if getattr(args, f"ssl_{name}") not in (None, 0):
                flag = f"--ssl-{name.replace('_', '-')}"
                raise ConfigError(f"{flag} needs --ssl-certfile; without it the server would speak plain HTTP")
        return None
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against")
    if args.ssl_ca_certs and args.ssl_cert_reqs != ssl.CERT_REQUIRED:
        logger.warning("clients need no certificate; --ssl-cert-reqs 2 would require one")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(args.ssl_cert_reqs)
    with _blaming("--ssl-certfile and --ssl-keyfile", "a certificate and its key, in PEM"):
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
    if args.ssl_ca_certs:
        with _blaming("--ssl-ca-certs", "certificates in PEM"):
            context.load_verify_locations(args.ssl_ca_certs)
    if args.ssl_ciphers:
        with _blaming("--ssl-ciphers", "names that `openssl ciphers` lists"):
            context.set_ciphers(args.ssl_ciphers)
    return context


@contextmanager
def _blaming(flags: str, needed: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot use {flags}: {error}\n  fix: give {needed}") from error
