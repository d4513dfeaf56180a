"""Installs `spec.packages`, for the processes that run users' code."""

import logging
import os
import shutil
import site
import subprocess
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

from rljob_api import InputError
from rljob_api.errors import JobError
from rljob_api.redact import redact
from rljob_trainer.base.disk import sync
from rljob_trainer.model_files import s3
from rljob_trainer.workers.errors import brief

log = logging.getLogger(__name__)
_INSTALLED = "installed"  # This file marks an installation as finished.


def variables_for(packages: list[str] | None) -> dict[str, str]:
    """Installs the packages unless the cache has them, and returns the variables with which a worker finds them.

    They go into a virtual environment that also sees rljob's own packages. So pip fetches only what is missing or has
    the wrong version, and changes nothing that the trainer imports.
    """
    if not packages:
        return {}
    own = sorted(f"{each.name}=={each.version}" for each in distributions())
    with s3.entry((sys.version, own, sorted(packages), list(map(_version_of, packages)))) as folder:
        if not (folder / _INSTALLED).exists():
            _install(packages, folder)
    found = {"PYTHONPATH": _site_of(folder), "PATH": folder / "bin"}
    return {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in found.items()}


def _version_of(requirement: str) -> object:
    """Returns a value that changes when a local wheel or project changes."""
    path = Path(requirement)
    files = [path, *path.rglob("*.py"), *path.glob("pyproject.toml")] if os.path.exists(requirement) else []
    return [file.stat().st_mtime_ns for file in sorted(files) if file.is_file() and "build" not in file.parts]


def _site_of(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def _install(packages: list[str], folder: Path) -> None:
    log.info("Installing packages: %s", redact(", ".join(packages)))
    shutil.rmtree(folder, ignore_errors=True)
    venv.create(folder, symlinks=True)
    (_site_of(folder) / "rljob.pth").write_text("\n".join(site.getsitepackages()))
    pip = [sys.executable, "-m", "pip", "--python", str(folder), "install", "--no-input", "--disable-pip-version-check"]
    done = subprocess.run([*pip, "--no-cache-dir", "--", *packages], capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.lower().startswith("error")]
        is_unreachable = "Retrying (Retry(total=0" in done.stderr
        cause = "pip cannot reach its index" if is_unreachable else " ".join(errors) or done.stderr[-800:]
        raise (JobError if is_unreachable else InputError)(f"packages cannot be installed: {brief(redact(cause))}")
    for path in folder.rglob("*"):
        if not path.is_symlink():
            sync(path)
    (folder / _INSTALLED).touch()
