"""Serves the page on loopback. It only reads."""

import re
import secrets
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from plangate.record.reader import Reader
from plangate.spec.errors import InputError, PlangateError
from plangate.viewer.page import Page
from plangate.viewer.run import Run, find, listed, place_of

_RUNS_OFFERED = 50
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the rest is in the page, so that an export has it too
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(
    id: str | None = None,
    home: str | Path | None = None,
    database_url: str | None = None,
    *,
    port: int = 0,
    browser: bool = True,
    announce: Callable[[str], object] = print,
) -> None:
    """Show a run, by default the latest, until Ctrl-C. `announce` is given the page's address."""
    with Viewer(id, home, database_url, port=port) as viewer, suppress(KeyboardInterrupt):
        announce(viewer.url)
        if browser:
            webbrowser.open(viewer.url)
        while viewer.thread.is_alive():
            viewer.thread.join(1)  # Windows delivers no Ctrl-C during an endless wait


class Viewer:
    """The server, on a thread of its own for as long as its `with` block lasts."""

    def __init__(
        self, id: str | None = None, home: str | Path | None = None, database_url: str | None = None, *, port: int = 0
    ) -> None:
        self._place = place_of(home, database_url)
        self._first = find(Reader(self._place), id)
        self._lock = threading.Lock()
        self._shown: tuple[str, str, Page] | None = None
        try:
            self._http = ThreadingHTTPServer(("127.0.0.1", port), lambda *args: _Handler(self, *args))
        except (OSError, OverflowError) as error:
            raise InputError(f"The viewer can't listen on port {port}: {error}. Choose another.") from None
        self.secret = secrets.token_urlsafe(16)  # every user of the machine can reach loopback
        self.url = f"http://127.0.0.1:{self._http.server_port}/{self.secret}/"
        self.thread = threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True)

    def __enter__(self) -> "Viewer":
        self.thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._http.shutdown()
        self._http.server_close()

    def answer(self, name: str, id: str | None) -> str:
        reader = Reader(self._place)
        id = find(reader, id or self._first)
        revision = f"{reader.revision(id)} {listed(reader, [id])[0]['status']}"  # a kill adds nothing to the record
        newest = reader.roots()[:_RUNS_OFFERED]
        version = f"{revision} {newest[0]}"
        if name == "version":
            return version
        with self._lock:
            if not self._shown or self._shown[:2] != (id, revision):
                self._shown = id, revision, Page(Run(reader, id))
            page = self._shown[2]
            if name in ("", "overview"):
                runs = listed(reader, newest if id in newest else [*newest, id])
                return page.overview(runs) if name else page.whole(runs=runs, version=version)
            if name not in page.parts:
                raise InputError("There is no such page.")
            return page.parts[name]()


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def __init__(self, viewer: Viewer, *args: Any) -> None:
        self.viewer = viewer
        with suppress(ConnectionError):  # the tab was closed
            super().__init__(*args)

    def do_GET(self) -> None:
        # Any port will do, so that a forwarded one works. A rebound DNS name is what must not.
        if not re.fullmatch(r"(127\.0\.0\.1|localhost)(:\d+)?", ",".join(self.headers.get_all("Host", ())).lower()):
            return self._send(403, "This page is served only as 127.0.0.1 or localhost.")
        path, _, query = self.path.partition("?")
        secret, slash, name = path[1:].partition("/")
        if not (slash and secrets.compare_digest(secret.encode(), self.viewer.secret.encode())):
            return self._send(403, "Open the whole address that the viewer printed. It is new at each start.")
        try:
            return self._send(200, self.viewer.answer(name, dict(parse_qsl(query)).get("run")), "html")
        except PlangateError as error:
            return self._send(404 if isinstance(error, InputError) else 500, str(error))

    def _send(self, status: int, text: str, kind: str = "plain") -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        for name, value in {
            "Content-Type": f"text/{kind}; charset=utf-8",
            "Content-Length": len(body),
            **_HEADERS,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
