"""The HTTP server: access checks, routes and static assets."""

import asyncio
import os
import re
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from xstatic.pkg import leaflet

from cellflow import report
from cellflow.errors import CellflowError
from cellflow.store.run_directory import RunDirectory
from cellflow.viewer import queries, run_api, slide_api
from cellflow.viewer.cohort import UnknownImageError
from cellflow.viewer.pixels import ImageOfflineError
from cellflow.viewer.session import Session

_LOOPBACK_ADDRESS = "127.0.0.1"
# Any port, because an SSH tunnel can listen on another one.
_ALLOWED_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_MAX_BODY_BYTES = 2**24
_IMAGE_THREAD_COUNT, _JSON_THREAD_COUNT = 3, 4
_SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]
_ERROR_STATUSES = {UnknownImageError: 404, run_api.ReadOnlyError: 403, ImageOfflineError: 503}
_WEB, _REPORT_WEB = Path(__file__).with_name("web"), Path(report.__file__).with_name("web")
_SCRIPTS = ("state", "labels", "retraining", "cohort", "gallery", "map", "panels", "slide", "app")

type Handler = Callable[[Session, Any], Response | dict[str, Any]]
_IMAGE_ROUTES: list[tuple[str, str, Handler, type[BaseModel]]] = [
    ("GET", "pixels", slide_api.render_pixel_tile, queries.PixelQuery),
    ("GET", "overlay", slide_api.render_overlay_tile, queries.OverlayQuery),
    ("GET", "thumbnail", slide_api.render_thumbnail, queries.ImageQuery),
    ("GET", "window", slide_api.render_window, queries.WindowQuery),
    ("GET", "model", run_api.download_model, queries.Query),
]
_JSON_ROUTES: list[tuple[str, str, Handler, type[BaseModel]]] = [
    ("GET", "run", run_api.describe_run, queries.Query),
    ("GET", "images", run_api.list_images, queries.ListingQuery),
    ("GET", "gallery", run_api.list_gallery, queries.GalleryQuery),
    ("GET", "image", slide_api.describe_image, queries.ImageQuery),
    ("GET", "legend", slide_api.describe_legend, queries.LegendQuery),
    ("GET", "scores", run_api.get_scores, queries.Query),
    ("POST", "select", slide_api.select_cells, queries.SelectionQuery),
    ("POST", "labels", run_api.save_labels, queries.LabelEdit),
    ("POST", "undo", run_api.undo_labels, queries.UndoEdit),
    ("POST", "classes", run_api.edit_classes, queries.ClassEdit),
    ("POST", "retrain", run_api.retrain_model, queries.RetrainQuery),
    ("POST", "model", run_api.save_model, queries.Query),
]


class AccessMiddleware:
    """Checks the Host, Origin and token of every request.

    The token is a query parameter, because a cookie would also be sent to the host's other ports.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    def _find_refusal(self, request: Request) -> str | None:
        host = request.headers.get("host", "")
        if not _ALLOWED_HOST.fullmatch(host):
            return "The Host header must be 127.0.0.1 or localhost."
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return "Requests from another origin are refused."
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), self._token):
            return "The token is missing or wrong. Open the URL that `cellflow view` printed."
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        refusal = self._find_refusal(Request(scope))
        app = PlainTextResponse(refusal, 403) if refusal else self._app
        await app(scope, receive, send_with_headers)


async def _parse_query(request: Request, query_class: type[BaseModel]) -> BaseModel:
    if request.method == "POST":
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_BODY_BYTES:
                raise CellflowError(f"the request exceeds {_MAX_BODY_BYTES >> 20} MB")
        return query_class.model_validate_json(body)
    parameters = request.query_params
    lists = {
        name: parameters.getlist(name) for name in queries.LIST_PARAMETERS if name in parameters
    }
    return query_class.model_validate(dict(parameters) | lists)


def _create_endpoint(
    session: Session, executor: ThreadPoolExecutor, handler: Handler, query_class: type[BaseModel]
) -> Callable:
    def call_handler(query: BaseModel) -> Response | dict[str, Any]:
        try:
            return handler(session, query)
        finally:
            # Arrow's allocator would otherwise keep each thread's freed row groups.
            pa.default_memory_pool().release_unused()

    async def handle_request(request: Request) -> Response:
        try:
            query = await _parse_query(request, query_class)
            result = await asyncio.wrap_future(executor.submit(call_handler, query))
        except ValidationError as error:
            detail = error.errors()[0]
            return PlainTextResponse(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}", 400)
        except CellflowError as error:
            return PlainTextResponse(str(error), _ERROR_STATUSES.get(type(error), 400))
        except OSError as error:
            return PlainTextResponse(str(error), 503)
        return result if isinstance(result, Response) else JSONResponse(result)

    return handle_request


def _create_asset_route(path: str, media_type: str, text: str) -> Route:
    async def send_asset(request: Request) -> Response:
        return Response(text, media_type=media_type)

    return Route(path, send_asset)


def _join_files(*paths: Path) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def create_app(session: Session, token: str) -> ASGIApp:
    library = Path(leaflet.BASE_DIR)
    styles = _join_files(library / "leaflet.css", _REPORT_WEB / "style.css", _WEB / "style.css")
    scripts = _join_files(_REPORT_WEB / "dom.js", *(_WEB / f"{name}.js" for name in _SCRIPTS))
    routes = [
        _create_asset_route(
            "/", "text/html", _join_files(_WEB / "page.html").replace("$token", token)
        ),
        _create_asset_route("/viewer.css", "text/css", styles),
        _create_asset_route("/leaflet.js", "text/javascript", _join_files(library / "leaflet.js")),
        _create_asset_route("/viewer.js", "text/javascript", f'"use strict";\n{scripts}'),
    ]
    # Separate pools bound the memory of tile reads, and keep slow tiles from delaying a save.
    for table, thread_count in (
        (_IMAGE_ROUTES, _IMAGE_THREAD_COUNT),
        (_JSON_ROUTES, _JSON_THREAD_COUNT),
    ):
        executor = ThreadPoolExecutor(thread_count)
        compression = [Middleware(GZipMiddleware, compresslevel=1)] * (table is _JSON_ROUTES)
        for method, name, handler, query_class in table:
            endpoint = _create_endpoint(session, executor, handler, query_class)
            routes.append(Route(f"/api/{name}", endpoint, methods=[method], middleware=compression))
    return AccessMiddleware(Starlette(routes=routes), token)


class Viewer:
    """A server for one run directory. It accepts connections from its creation.

    Attributes
    ----------
    url : str
        The address of the page, with the token.
    """

    def __init__(self, path: str | Path, port: int = 0) -> None:
        self.session = Session(RunDirectory.open(path))
        try:
            self._socket = socket.create_server((_LOOPBACK_ADDRESS, port))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise CellflowError(
                f"cannot listen on port {port}: {cause}; choose another --port"
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        token, self.port = secrets.token_urlsafe(24), self._socket.getsockname()[1]
        self.url = f"http://{_LOOPBACK_ADDRESS}:{self.port}/?token={token}"
        config = uvicorn.Config(
            create_app(self.session, token),
            ws="none",
            lifespan="off",
            log_level="warning",
            proxy_headers=False,
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)

    def serve_requests(self) -> None:
        """Serve until `stop` or a signal."""
        self.session.schedule_updates()
        self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True
