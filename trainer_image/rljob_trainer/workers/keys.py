"""Checks the key with which a caller proves that it belongs to the job."""

import hmac

from aiohttp import web


def check_key(request: web.Request, key: str) -> None:
    given = request.headers.get("authorization", "").encode(errors="replace")
    if not hmac.compare_digest(given, f"Bearer {key}".encode()):
        raise web.HTTPUnauthorized
