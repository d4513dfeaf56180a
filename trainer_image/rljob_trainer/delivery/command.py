"""The command of an export's pod, and what it shares with `rljob run`."""

import json
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

from rljob_api import Report
from rljob_api.errors import JobError
from rljob_trainer.delivery.card import model_card
from rljob_trainer.delivery.destinations import MARKER, deliver
from rljob_trainer.runs.stages import best_model, stages_of
from rljob_trainer.runtime.outcome import leave_report, start_logging
from rljob_trainer.runtime.pod_context import PodContext

log = logging.getLogger("rljob_trainer")


def export(run: Path, uri: str) -> None:
    """Of a run that has ended. Doing it twice does no harm."""
    model, step = best_model(run)
    stages = stages_of(run)
    job = stages[-1]["name"]
    dtype = json.loads((model / "config.json").read_bytes())["dtype"]
    texts = {"README.md": model_card(stages, dtype), MARKER: json.dumps({"job": job, "step": step})}
    with tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
        for name, text in texts.items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        found = ((folder, path) for folder in (model, Path(scratch)) for path in folder.rglob("*") if path.is_file())
        deliver(uri, job, {str(path.relative_to(folder)): path for folder, path in found})
    log.info("The model of step %d is in %s.", step, uri)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))  # a container's first process has none
    context = PodContext(os.environ)
    start_logging(context)
    settings = context.with_destination(context.job().spec).export
    try:
        if settings:  # else it has been removed since the pod was made
            export(context.output, settings.uri)
    except JobError as error:
        log.error("%s", error)
        leave_report(context, Report(reason=error.reason, message=str(error)), leader=True)
        sys.exit(error.exit_status)
