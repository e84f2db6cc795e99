"""Who may use the server: holders of a key, or else anyone but a web page."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers

from core_engine.server.errors import ApiError
from core_engine.server.settings import ServerSettings


class Access:
    def __init__(self, settings: ServerSettings) -> None:
        self._keys = [key.encode() for key in settings.api_keys]
        self._metrics_key = settings.metrics_key
        self._origins = settings.allowed_origins
        self._hosts = {
            _name_in(host) for host in ("localhost", settings.loopback_host or "localhost", *settings.allowed_hosts)
        }
        # A server on another address is called by names that it cannot know.
        self._checks_host = bool(settings.allowed_hosts or (settings.loopback_host and not self._keys))

    def identify(self, path: str, headers: Headers) -> int:
        """The number of the caller's key, which is 0 where there are none."""
        host, origin = headers.get("host"), headers.get("origin")
        if self._checks_host and host is not None and not self._is_ours(_name_in(host)):
            # A page can point its own name at this machine, and then counts as the same site.
            message = f"this server does not answer to the host name {host[:200]!r}; list it with --allowed-hosts"
            raise ApiError(403, message, code="host_not_allowed")
        wants_metrics = path.startswith("/metrics")
        if wants_metrics and self._metrics_key:
            return _key_number(headers, [self._metrics_key.encode()], "the key of --metrics-key")
        if self._keys:
            number = _key_number(headers, self._keys, "the API key")
            if wants_metrics and len(set(self._keys)) > 1:
                # On a quiet server, the totals give the size and time of each of another key's requests.
                message = "metrics cover the requests of every key; give their reader its own with --metrics-key"
                raise ApiError(403, message, code="metrics_not_allowed")
            return number
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            message = f"web pages from {origin[:200]!r} may not use this server; list theirs with --allowed-origins"
            raise ApiError(403, message, code="origin_not_allowed")
        return 0

    def _is_ours(self, name: str) -> bool:
        if name in self._hosts or "*" in self._hosts:
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified


def _key_number(headers: Headers, keys: list[bytes], name: str) -> int:
    """Anthropic's clients may send both headers, one of them with a placeholder."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for given in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        matches = [secrets.compare_digest(given.encode("latin-1"), key) for key in keys]
        if any(matches):
            return matches.index(True)
    message = f"{name} is missing or wrong; send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _name_in(host: str) -> str:
    """Without a port, brackets or a final dot."""
    found = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*):\d*", host)
    return (found[1] or found[2] or "" if found else host).lower().removesuffix(".")
