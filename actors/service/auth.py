"""Authentication: the service's API keys, and the signed cookie that replaces a key in a browser."""

import hashlib
import hmac
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from protocol.errors import ConfigError
from protocol.redaction import REDACTED, may_be_secret

_KEY_VARIABLES = ("ENVIRONMENT_API_KEY", "dev_environment_api_key", "DEV_ENVIRONMENT_API_KEY")
_VALID_KEY = re.compile(r"[\x20-\x2b\x2d-\x7e]+")
_URL_USER = re.compile(r"(?<=://)[^/?#]*@")


Headers = Iterable[tuple[bytes, bytes]]

COOKIE_SECONDS = 12 * 3_600
_COOKIE = rb"(?:^|;)\s*%s=(([0-9]{1,12})\.[0-9a-f]{16})\.([0-9a-f]{64})(?=;|$)"


def keys_from_environment() -> list[str]:
    primary = next(filter(None, (os.environ.get(name, "").strip() for name in _KEY_VARIABLES)), "")
    aliases = os.environ.get("ENVIRONMENT_API_KEY_ALIASES", "").split(",")
    return [key for key in map(str.strip, [primary, *aliases]) if key]


class ApiKeys:
    """The keys that the service accepts. With none, this is falsy and accepts no request."""

    def __init__(self, keys: Sequence[str] | None) -> None:
        given = keys_from_environment() if keys is None else [keys] if isinstance(keys, str) else keys
        self._keys = [key.strip() for key in given]
        if not all(map(_VALID_KEY.fullmatch, self._keys)):
            raise ConfigError(
                "a key must be ASCII text without a comma, or no header could carry it; "
                "further keys go in ENVIRONMENT_API_KEY_ALIASES"
            )
        self._digests = [_digest(key.encode()) for key in self._keys]
        # Ignore case, because messages echo names in lower case. Try the longest key first, because one key
        # may be a prefix of another.
        longest_first = sorted(self._keys, key=len, reverse=True)
        self._any_key = re.compile("|".join(map(re.escape, longest_first)), re.IGNORECASE)

    def __bool__(self) -> bool:
        return bool(self._keys)

    def accept(self, headers: Headers) -> bool:
        """Whether a request's headers carry one of the keys."""
        # Compare digests, so that timing does not reveal a key's length either.
        sent = map(_digest, _keys_in(headers))
        return any(hmac.compare_digest(one, known) for one in sent for known in self._digests)

    def redact(self, value: Any) -> Any:
        """Makes request data safe to echo: hides these keys, secret-named fields and credentials in URLs."""
        if isinstance(value, dict):
            return {
                self.redact(name): REDACTED if _is_secret(name, item) else self.redact(item)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.redact(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.redact_text(strip_credentials(value) if "://" in value else value)

    def redact_text(self, text: str) -> str:
        """Hides every occurrence of these keys in `text`."""
        return self._any_key.sub(REDACTED, text) if self._keys else text


def strip_credentials(url: str) -> str:
    """Removes a URL's user, query and fragment, which are the parts that can hold credentials."""
    return _URL_USER.sub("", url.partition("?")[0].partition("#")[0], count=1)


def _is_secret(name: str, item: Any) -> bool:
    return isinstance(item, str | list | dict) and may_be_secret(name)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _keys_in(headers: Headers) -> Iterator[bytes]:
    for name, value in headers:
        scheme, _, credentials = value.strip().partition(b" ")
        if name in (b"x-api-key", b"x-api-keys"):
            yield from map(bytes.strip, value.split(b","))
        elif name == b"authorization" and scheme.lower() == b"bearer":
            yield from map(bytes.strip, credentials.split(b","))


class CookieSigner:
    """Issues and checks the viewer's sign-in cookie, which gives access to the viewer and nothing else.

    The signing secret is random for each start, so a cookie reveals nothing about the API key, and a restart
    invalidates it.
    """

    def __init__(self, lifetime_seconds: int = COOKIE_SECONDS) -> None:
        self.lifetime_seconds = lifetime_seconds
        # A browser shares cookies between the ports of a host, so each service needs a name of its own.
        self.name = f"episodes_viewer_{secrets.token_hex(4)}"
        self._pattern = re.compile(_COOKIE % self.name.encode())
        self._secret = secrets.token_bytes(32)
        self._revoked: dict[bytes, int] = {}
        """Each signed-out cookie, with its expiry."""

    def issue(self) -> str:
        """Returns a new cookie value, `EXPIRY.ID.SIGNATURE`."""
        signed = f"{int(time.time()) + self.lifetime_seconds}.{secrets.token_hex(8)}"
        return f"{signed}.{self._signature(signed.encode())}"

    def accept(self, headers: Headers) -> bool:
        """Whether a request's headers carry a cookie from this signer that is neither expired nor revoked."""
        return bool(self._valid_in(headers))

    def revoke(self, headers: Headers) -> None:
        """Ends the validity of the cookies in a request's headers, and of any copy of them."""
        unexpired = {signed: expiry for signed, expiry in self._revoked.items() if time.time() < expiry}
        self._revoked = unexpired | self._valid_in(headers)

    def _valid_in(self, headers: Headers) -> dict[bytes, int]:
        sent = (
            found for name, value in headers if name == b"cookie" for found in self._pattern.findall(value)
        )
        return {
            signed: int(expiry)
            for signed, expiry, signature in sent
            if hmac.compare_digest(signature.decode(), self._signature(signed))
            and time.time() < int(expiry)
            and signed not in self._revoked
        }

    def _signature(self, signed: bytes) -> str:
        return hmac.new(self._secret, signed, "sha256").hexdigest()
