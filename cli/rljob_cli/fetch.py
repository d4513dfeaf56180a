"""`rljob fetch`: a cluster job's model or run folder, onto this machine."""

import glob
import hashlib
import json
import re
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from rljob_api import InputError, Report
from rljob_cli.remote_run import RemoteRun, open_run

_REMADE = ("data-cache/", "weights/", "from-jobs/")  # a run makes these again


def fetch(arguments: Namespace) -> None:
    """The folder appears only when it is whole. A fetch that was cut short goes on from its draft."""
    output: Path = (arguments.output or Path(arguments.name)).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists. Give another --output.")
    with open_run(arguments, arguments.name) as run:
        prefix = "" if arguments.all else f"{_checkpoint(run, arguments.step)}/model/"
        wanted = [file for file in run.files if file.path.startswith(prefix) and not file.path.startswith(_REMADE)]
        if not wanted:
            raise InputError(f"The run folder of {arguments.name} is empty.")
        draft = output.with_name(f".{output.name}.partial-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]}")
        for other in set(output.parent.glob(f".{glob.escape(output.name)}.partial-*")) - {draft}:
            shutil.rmtree(other)
        run.copy(wanted, draft)
    (draft / prefix).replace(output)
    shutil.rmtree(draft, ignore_errors=True)
    print(output)


def _checkpoint(run: RemoteRun, step: int | None) -> str:
    """By default the best, and else the newest."""
    names = (re.match(r"checkpoints/step-(\d+)/model/", file.path) for file in run.files)
    saved = sorted({int(name[1]) for name in names if name})
    if not saved:
        raise InputError("The job has no checkpoint yet.")
    if step is None:
        best = run.job.status.best if run.job else _result(run).best
        step = best.step if best and best.step in saved else saved[-1]
    if step not in saved:
        raise InputError(f"Step {step} has no checkpoint. These have: {', '.join(map(str, saved))}.")
    return f"checkpoints/step-{step}"


def _result(run: RemoteRun) -> Report:
    with tempfile.TemporaryDirectory() as scratch:
        run.copy([file for file in run.files if file.path == "result.json"], Path(scratch))
        path = Path(scratch, "result.json")
        return Report.model_validate({"best": json.loads(path.read_text()).get("best")}) if path.exists() else Report()
