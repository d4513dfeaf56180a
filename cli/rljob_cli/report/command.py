"""`rljob report` writes the page to a file or, with --live, serves it until it is interrupted."""

import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from rljob_api import InputError
from rljob_api.errors import JobError
from rljob_cli.report.live import LiveReport, serve
from rljob_cli.report.page import Report
from rljob_cli.report.places import InBucket, InCluster, Place, place_of
from rljob_cli.report.run import NotStarted
from rljob_trainer.base.disk import out_of_space

REFRESH_SECONDS = 1
REMOTE_REFRESH_SECONDS = 5


def report(arguments: Namespace) -> None:
    if arguments.port is not None and not arguments.live:
        raise InputError("--port needs --live.")
    with tempfile.TemporaryDirectory(prefix="rljob-") as scratch, ExitStack() as exits:
        found = (place_of(given, arguments, Path(scratch)) for given in dict.fromkeys(arguments.folders))
        places = [exits.enter_context(closing(place)) for place in found]
        if arguments.live:
            _serve(places, arguments.port or 0)
        else:
            _write(places, arguments.output)


def _write(places: Sequence[Place], output: Path) -> None:
    for place in places:
        place.refresh()
    page = Report.read(places).as_file()
    try:
        output.write_text(page, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        unwritable = InputError(f"{output} cannot be written: {error.strerror}.")
        raise out_of_space(error, output, advice="") or unwritable from None
    print(output)


def _serve(places: Sequence[Place], port: int) -> None:
    is_remote = any(isinstance(place, InBucket | InCluster) for place in places)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A reader pod is deleted after either signal.
    live = LiveReport(places)
    try:
        live.refresh()
    except NotStarted as error:
        live.note(error)
    server, address = serve(live, port)
    with server, suppress(KeyboardInterrupt):
        print(address, flush=True)
        print("The page follows the run until you press Ctrl-C.", file=sys.stderr)
        while True:
            time.sleep(REMOTE_REFRESH_SECONDS if is_remote else REFRESH_SECONDS)
            try:
                live.refresh()
                live.note(None)
            except (JobError, OSError) as error:
                live.note(error)
