"""Serves the console's files. They hold no data, so they need no key; what they fetch does."""

from importlib.resources import files
from urllib.parse import urlsplit

from aiohttp import web

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {f"/console/{file.name}": file for file in files(__name__).joinpath("static").iterdir()}
_FILES["/"] = _FILES.pop("/console/index.html")
PATHS = frozenset(_FILES)


def add_routes(app: web.Application, inference_url: str | None) -> None:
    """Serve the console. Its pages run only their own scripts, and reach only the registry and the inference API."""
    inference = "{}://{}".format(*urlsplit(inference_url)) if inference_url else ""
    policy = f"default-src 'self'; connect-src 'self' {inference}; frame-ancestors 'none'; base-uri 'none'"
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    texts = {path: file.read_text("utf-8") for path, file in _FILES.items()}

    async def serve(request: web.Request) -> web.Response:
        kind = _TYPES[_FILES[request.path].name.rpartition(".")[2]]
        return web.Response(text=texts[request.path], content_type=kind, headers=headers)

    app.add_routes(web.get(path, serve) for path in PATHS)
