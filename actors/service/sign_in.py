"""The cookie that stands for the key in a browser. It opens the viewer and nothing else."""

import hmac
import re
import secrets
import time

from actors.service.keys import Headers

COOKIE = "episodes_viewer"
LIFETIME_SECONDS = 12 * 3_600
_TICKET = re.compile(rb"(?:^|;)\s*%s=([0-9]{1,12})\.([0-9a-f]{64})(?=;|$)" % COOKIE.encode())


class Tickets:
    """Signed with this start's own secret, so a ticket says nothing of the key and a restart voids it."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)

    def issue(self) -> str:
        expiry = str(int(time.time()) + LIFETIME_SECONDS)
        return f"{expiry}.{self._signature(expiry.encode())}"

    def accept(self, headers: Headers) -> bool:
        offered = (found for name, value in headers if name == b"cookie" for found in _TICKET.findall(value))
        return any(
            hmac.compare_digest(signature.decode(), self._signature(expiry)) and time.time() < int(expiry)
            for expiry, signature in offered
        )

    def _signature(self, expiry: bytes) -> str:
        return hmac.new(self._secret, expiry, "sha256").hexdigest()
