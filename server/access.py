"""Who may call the server."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request

from .errors import ApiError

# Nobody can point a public name under these at this machine.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


@dataclass(frozen=True)
class Access:
    """`origins` are the web pages that may call, or `*`."""

    api_key: str | None = None
    origins: tuple[str, ...] = ()

    def check(self, request: Request) -> None:
        """Raise unless `request` may go on."""
        headers = request.headers
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.origins):
            raise ApiError(403, "Web pages may not call this server. Use --allow-origin.")
        if request.scope["path"] == "/health":
            return
        if self.api_key is not None:
            bearer = headers.get("authorization", "").partition(" ")[2]
            keys = (key.encode("latin-1") for key in (bearer, headers.get("x-api-key", "")))
            if not any(secrets.compare_digest(key, self.api_key.encode()) for key in keys):
                raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        elif not self._is_own_name(headers.get("host", "")):
            raise ApiError(403, "A public host name needs a server with --api-key.")

    def _is_own_name(self, host: str) -> bool:
        """A page whose own name has been pointed here sends no origin with a GET."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if "." in name and not name.endswith(_LOCAL_DOMAINS):
                ipaddress.ip_address(name)
        except ValueError:
            return "*" in self.origins or any(o.endswith(f"//{host}") for o in self.origins)
        return True
