"""What each `format` of a string means. Where validators differ, it is what all of them accept."""

import base64
import ipaddress
import json
import re
from collections.abc import Callable
from typing import NamedTuple

from pydantic_core import MultiHostUrl, Url


class Format(NamedTuple):
    body: str
    parse: Callable[[str], object] = str
    """Raises ValueError for what the pattern cannot rule out."""

    @property
    def pattern(self) -> str:
        return f"^(?:{self.body})$"


def _parse_regex(text: str) -> None:
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(error) from error


def _parse_jwt(text: str) -> None:
    if "alg" not in json.loads(base64.urlsafe_b64decode(text.partition(".")[0] + "==")):
        raise ValueError("its header names no algorithm")


def _uuid(version: str, variant: str) -> Format:
    return Format(f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}")


def _base64(digit: str) -> Format:
    """The last digit's spare bits are zero."""
    return Format(f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?")


def _ipv6() -> str:
    def groups(low: int, high: int) -> str:
        return f"{_GROUP}(?::{_GROUP}){{{low - 1},{high - 1}}}"

    # `::` stands for one or more of the eight groups.
    shortened = [f"{groups(before, before)}::(?:{groups(1, 7 - before)})?" for before in range(1, 7)]
    ends = [groups(8, 8), f"{groups(7, 7)}::", f"::(?:{groups(1, 7)})?", f"::[fF]{{4}}:{_IPV4}"]
    return f"(?:{'|'.join(shortened + ends)})"


_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_IPV6 = _ipv6()
_IPV4_PREFIX = rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?"
_IPV6_PREFIX = rf"{_IPV6}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_MINUTE})"
_FEW, _MANY = r"\d{1,5}", r"\d{1,7}"  # more would overflow a timedelta
_SPAN_DAYS = f"(?:{_FEW}Y(?:{_FEW}M(?:{_MANY}D)?)?|{_FEW}M(?:{_MANY}D)?|{_MANY}D)"
_SPAN_TIME = f"T(?:{_FEW}H(?:{_MANY}M(?:{_MANY}S)?)?|{_MANY}M(?:{_MANY}S)?|{_MANY}S)"

_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_NO_LONG_LABEL = r"(?!.*[a-zA-Z0-9-]{64})"
_DOMAIN = r"(?:[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,}"
_EMAIL = rf"(?![^@]{{65}}|.{{255}})(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@{_NO_LONG_LABEL}{_DOMAIN}"

_PLAIN = rf"(?:[\w.~!$&'()*+,;=:-]|%{_HEX}{_HEX})"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_HOST = rf"(?:(?:[\w-]+\.)*[a-zA-Z][\w-]*|{_IPV4}|\[{_IPV6}\])(?::{_PORT})?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*"
_PATH = f"(?:{_PLAIN}|[@/])*"
_ENDING = rf"(?:\?(?:{_PLAIN}|[@/?])*)?(?:#(?:{_PLAIN}|[@/?])*)?"
_PLACE = f"//(?:{_PLAIN}+@)?{_HOST}(?:/{_PATH})?"
_URI = f"(?:{_SCHEME}:(?:{_PLACE}|/?{_PLAIN}{_PATH})|file:///{_PATH}){_ENDING}"

STANDARD = {
    "date": Format(_DATE),
    "time": Format(_TIME),
    "date-time": Format(f"{_DATE}T{_TIME}"),
    "duration": Format(f"P(?:{_SPAN_DAYS}(?:{_SPAN_TIME})?|{_SPAN_TIME}|{_FEW}W)"),
    "email": Format(_EMAIL),
    "idn-email": Format(_EMAIL),
    "hostname": Format(rf"(?!.{{254}}){_NO_LONG_LABEL}{_LABEL}(?:\.{_LABEL})*"),
    "ipv4": Format(_IPV4),
    "ipv6": Format(_IPV6),
    "uuid": _uuid(_HEX, _HEX),
    "uri": Format(_URI, Url),
    "iri": Format(_URI, Url),
    "uri-reference": Format(f"{_URI}|(?:(?:[\\w.~-]+|/{_PLAIN}*)(?:/{_PATH})?)?{_ENDING}"),
    "json-pointer": Format("(?:/(?:[^~/]|~[01])*)*"),
    "regex": Format(r"[\s\S]*", _parse_regex),
}
FORMATS = STANDARD | {
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "url": Format(_URI, Url),
    "http-url": Format(f"https?:{_PLACE}{_ENDING}", Url),
    "multi-host-uri": Format(f"{_SCHEME}://(?:{_PLAIN}+@)?{_HOST}(?:,{_HOST})*(?:/{_PATH})?{_ENDING}", MultiHostUrl),
    "name-email": Format(rf"{_EMAIL}|\w+(?: \w+)* <{_EMAIL}>"),
    "ipvanyaddress": Format(f"{_IPV4}|{_IPV6}"),
    "ipv4interface": Format(_IPV4_PREFIX),
    "ipv6interface": Format(_IPV6_PREFIX),
    "ipvanyinterface": Format(f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
    "ipv4network": Format(_IPV4_PREFIX, ipaddress.ip_network),
    "ipv6network": Format(_IPV6_PREFIX, ipaddress.ip_network),
    "ipvanynetwork": Format(f"{_IPV4_PREFIX}|{_IPV6_PREFIX}", ipaddress.ip_network),
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": Format(r"-?\d+(?:/[1-9]\d*|\.\d+)?"),
    "decimal": Format(r"-?\d+(?:\.\d+)?"),
    "jwt": Format(r"eyJ[\w-]+\.[\w-]+\.[\w-]*", _parse_jwt),
}
ANY_TEXT = frozenset({"password", "binary", "path", "file-path", "directory-path"})
"""Formats that say how a string is used, and nothing of its text."""
INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
