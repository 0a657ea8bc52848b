"""Host names and IP addresses, checked before they go into a certificate or a configuration."""

import ipaddress
import re


def ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_host(text: str) -> bool:
    """Whether `text` is an IP address or has the form of a host name."""
    if ":" in text:
        return bool(re.fullmatch(r"[0-9a-fA-F:.]+", text) and ip(text))
    return bool(re.fullmatch(r"\w[\w.-]{0,252}", text, re.ASCII))
