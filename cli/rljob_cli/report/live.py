"""Serves the report on loopback, and keeps it current."""

import json
import re
import secrets
import sys
import threading
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.buckets import with_addresses
from rljob_api.errors import JobError
from rljob_api.redact import printable
from rljob_cli.report.answers import images_in
from rljob_cli.report.page import Report, page, run_folders
from rljob_cli.report.places import Place
from rljob_cli.report.run import FILES
from rljob_trainer.base.disk import STANDINGS


class LiveReport:
    """Holds the latest report. If the runs cannot be read, the report stays as it was, and the page says why."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places
        self._lock = threading.Lock()  # Only one thread at a time copies files.
        self._report = Report([], [])
        self._read_from: object = None  # The report was read from files of these sizes and times.
        self.state: Json = self._report.state() | {"version": ""}
        self.problem = ""

    def refresh(self) -> None:
        with self._lock:
            try:
                for place in self._places:
                    place.refresh()
                if (now := self._fingerprint()) != self._read_from:
                    self._report = Report.read(self._places)
                    self.state = self._report.state() | {"version": secrets.token_hex(8)}
                    self._read_from = now
            finally:
                for place in self._places:
                    place.rest()

    def note(self, problem: Exception | None) -> None:
        text = with_addresses(str(problem or ""))
        if text and text != self.problem:
            print(printable(f"rljob: {text} The report tries again."), file=sys.stderr)
        self.problem = text

    def answers(self, run: int, step: int) -> Json | None:
        with self._lock:
            found = self._report.found[run] if run < len(self._report.found) else None
            answers = found.answers(step) if found and step in found.run.answered_steps else None
            return answers | {"images": found.previews(images_in(answers))} if found and answers else None

    def _fingerprint(self) -> object:
        paths = [folder / name for folder, _ in run_folders(self._places) for name in FILES]
        paths += [part / STANDINGS for place in self._places for part in place.parts()]
        details = [(path, path.stat()) for path in paths if path.exists()]
        return [(path, each.st_size, each.st_mtime_ns) for path, each in details], [
            each.status for each in self._places
        ]


def serve(report: LiveReport, port: int) -> tuple[ThreadingHTTPServer, str]:
    """Starts a server on a thread, and returns it with the page's address.

    The address has a random part, so that neither a web site nor another user of the machine can read the answers.
    """
    root = f"/{secrets.token_urlsafe(16)}/"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            route = self.path[len(root) :]
            if not secrets.compare_digest(self.path[: len(root)].encode(), root.encode()):
                self.send_error(404)
            elif not route:
                self._send(200, "text/html", page(report.state, {}, is_live=True))
            elif route.startswith("state?after="):
                is_known = route == f"state?after={report.state['version']}"
                self._send_json(200, {"problem": report.problem, "state": None if is_known else report.state})
            elif match := re.fullmatch(r"answers/([0-9]{1,10})/([0-9]{1,10})", route):
                try:
                    self._send_json(200, report.answers(int(match[1]), int(match[2])))
                except (JobError, OSError) as error:
                    self._send_json(503, with_addresses(str(error)))
            else:
                self.send_error(404)

        def _send_json(self, status: int, value: object) -> None:
            self._send(status, "application/json", json.dumps(value))

        def _send(self, status: int, kind: str, body: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body.encode(errors="replace"))

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        raise InputError(f"The report cannot be served on port {port}: {error}") from None
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    return server, f"http://127.0.0.1:{server.server_port}{root}"
