"""Reads Harbor's task folders, and refuses the tasks that a sandbox cannot run as Harbor would."""

import json
import os
import posixpath
import re
import tempfile
import tomllib
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from pydantic import BaseModel, ValidationError

from rljob_api import InputError, Spec
from rljob_api.inputs import Source
from rljob_api.redact import redact
from rljob_api.sandbox import IMAGE
from rljob_api.text import open_text
from rljob_trainer.base.fetching import fetching
from rljob_trainer.data.columns import Record

TASK_COLUMN = "task"  # This column names a row's task, by its path from the folder `environment.harbor`.
SETTINGS = "task.toml"
TEST = "tests/test.sh"
# Benchmarks begin an instruction with a marker that keeps it out of training sets. Harbor shows it to no agent.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+", re.IGNORECASE)
_DOWNLOAD = re.compile(
    r"(?:^|&&)[ \t]*(apt(?:-get)? (?:update|install)|(?:uv )?pip3? install(?!.*--no-index)|uvx|npm install|git clone"
    r"|(?:curl|wget)(?=.* https://))\b",
    re.MULTILINE,
)
# Each of these settings, if it has a value, asks for something that a sandbox does not have.
_UNSUPPORTED = (
    "steps",
    "agent.user",
    "verifier.user",
    "verifier.environment",
    "verifier.collect",
    "environment.gpus",
    "environment.tpu",
    "environment.mcp_servers",
    "environment.skills_dir",
)


class Healthcheck(BaseModel):
    """Holds a command that succeeds once the task's environment is ready."""

    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    retries: int = 3


class _Environment(BaseModel):
    docker_image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    memory_mb: int | None = None
    allow_internet: bool = True
    network_mode: str = "public"
    healthcheck: Healthcheck | None = None


class _Verifier(BaseModel):
    timeout_sec: float = 600
    env: dict[str, str] = {}


class _Settings(BaseModel):
    environment: _Environment = _Environment()
    verifier: _Verifier = _Verifier()


@dataclass(frozen=True)
class Task:
    """Holds what an episode needs of one task."""

    folder: Path
    instruction: str
    image: str | None
    is_built: bool  # If true, the image was built from the task's Dockerfile, and so holds the task's files.
    workdir: str | None
    variables: dict[str, str]
    healthcheck: Healthcheck | None
    memory_bytes: int
    allows_network: bool
    test_seconds: float
    test_variables: dict[str, str]

    @property
    def downloads(self) -> str | None:
        """Returns a command of the task's test script that needs a network, if it has one."""
        script = (self.folder / TEST).read_text(errors="replace")
        return found[1] if (found := _DOWNLOAD.search(script)) else None

    @property
    def uploads(self) -> Path | None:
        """Returns the folder whose files go into the working directory. A Dockerfile's folder is not such a folder."""
        folder = self.folder / "environment"
        return folder if folder.is_dir() and not (folder / "Dockerfile").exists() else None


def task_folders(root: Path) -> dict[str, Path]:
    """Returns the task folders at or below `root`, by their paths from it. A task's own files hold no other task."""
    found = {}
    for parent, folders, files in os.walk(root, followlinks=True):
        is_task = SETTINGS in files or "instruction.md" in files
        folders[:] = [] if is_task else sorted(name for name in folders if not name.startswith("."))
        if is_task:
            found[Path(parent).relative_to(root).as_posix()] = Path(parent)
    return found


def read_tasks(root: Path) -> dict[str, Task]:
    if not (folders := task_folders(root)):
        raise InputError(f"environment.harbor: {root} is no folder with tasks, each of which has a {SETTINGS}.")
    return {name: read_task(folder) for name, folder in folders.items()}


def read_task(folder: Path) -> Task:
    path = folder / SETTINGS
    try:
        document = tomllib.loads(_text_of(path))
        settings = _Settings.model_validate(document)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not TOML: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    _refuse_unsupported(folder, document)
    if not (instruction := _CANARY.sub("", _text_of(folder / "instruction.md")).strip()):
        raise InputError(f"{folder / 'instruction.md'} is empty.")
    if not (folder / TEST).is_file():
        raise InputError(f"{folder / TEST}: no such file.")
    if b"\r\n" in (folder / TEST).read_bytes():
        raise InputError(f"{folder / TEST} has Windows line endings, which a shell cannot run. Save it with LF.")
    environment = settings.environment
    base, workdir, is_built = _read_dockerfile(folder / "environment" / "Dockerfile")
    if is_built and not environment.docker_image:
        raise InputError(
            f"{path} names no image, and rljob builds none. Build the task's Dockerfile, push the image, and name it in"
            " environment.docker_image."
        )
    if (image := environment.docker_image or base) and not re.fullmatch(IMAGE, image):
        raise InputError(f"{path}: {image!r:.100} is no name of an image.")
    return Task(
        folder=folder,
        instruction=instruction,
        image=image,
        is_built=is_built,
        workdir=environment.workdir or workdir,
        variables=environment.env,
        healthcheck=environment.healthcheck,
        memory_bytes=(environment.memory_mb or 0) << 20,
        allows_network=environment.allow_internet and environment.network_mode == "public",
        test_seconds=settings.verifier.timeout_sec,
        test_variables=settings.verifier.env,
    )


def _text_of(path: Path) -> str:
    try:
        with open_text(path, str(path)) as text:
            return text.read()
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _refuse_unsupported(folder: Path, document: dict[str, Any]) -> None:
    def value_of(setting: str) -> object:
        table, _, key = setting.rpartition(".")
        section = document.get(table) if table else document
        return section.get(key) if isinstance(section, dict) else None

    asked = [setting for setting in _UNSUPPORTED if value_of(setting) not in (None, 0, [], "root", "")]
    asked += ["verifier.environment_mode"] * (value_of("verifier.environment_mode") == "separate")
    asked += ["environment.os"] * (value_of("environment.os") not in (None, "linux"))
    if asked:
        raise InputError(f"{folder / SETTINGS} sets {asked[0]}, which rljob does not support.")
    for compose in folder.glob("environment/docker-compose.y*ml"):
        raise InputError(f"{compose} may start several containers, and a sandbox has only one.")


def _read_dockerfile(path: Path) -> tuple[str | None, str | None, bool]:
    """Returns a Dockerfile's base image and working directory, and whether it does anything else."""
    lines = _text_of(path).splitlines() if path.exists() else []
    instructions = [line.split() for line in lines if line.strip() and not line.lstrip().startswith("#")]
    is_plain = all(
        words[0].upper() in ("FROM", "WORKDIR") and len(words) == 2 and "$" not in words[1] for words in instructions
    )
    if not is_plain:
        return None, None, True
    base = workdir = None
    for instruction, value in instructions:
        if instruction.upper() == "FROM":
            base, workdir = value, None
        else:
            workdir = posixpath.join(workdir or "/", value.strip("\"'"))
    return base, workdir, False


def check_task_names(records: list[Record], tasks: Set[str]) -> None:
    """Checks that each row names a task, and gives the row's column its usual spelling."""
    for record in records:
        if not (column := record.named(TASK_COLUMN)):
            raise record.error(f'there is no column "{TASK_COLUMN}" that names a Harbor task. {record.listing}')
        if (name := posixpath.normpath(record.text(column).strip())) not in tasks:
            raise record.error(f"environment.harbor has no task {name!r:.100}. It has {min(tasks)!r}, for example.")
        record.values[TASK_COLUMN] = name


def with_local_tasks(spec: Spec, scratch: Path) -> Spec:
    """Returns the spec with the tasks on this disk, and with a file of rows in place of each set that is a folder."""
    roots = {each.harbor: Path(each.harbor) for each in spec.named_environments.values() if each.harbor}
    for at, address in enumerate(root for root in roots if "://" in root):
        roots[address] = scratch / f"tasks-{at}"
        try:
            with fetching(address, scratch, "Tasks are fetched there. Set TMPDIR to move it."):
                system, path = fsspec.core.url_to_fs(address)
                system.get(f"{path.rstrip('/')}/", f"{roots[address]}/", recursive=True)
        except (FileNotFoundError, PermissionError, ValueError) as error:
            raise InputError(redact(f"environment.harbor: {address} cannot be read: {error!r:.200}.")) from None

    def as_rows(source: Source) -> Source:
        for address, root in roots.items():
            if source.uri and f"{source.uri.rstrip('/')}/".startswith(f"{address.rstrip('/')}/"):
                below = source.uri[len(address.rstrip("/")) :].strip("/")
                if folders := task_folders(root / below):
                    rows = Path(tempfile.mkdtemp(dir=scratch), f"{Path(source.uri).name}.jsonl")
                    names = (folder.relative_to(root).as_posix() for folder in folders.values())
                    rows.write_text("".join(json.dumps({TASK_COLUMN: name}) + "\n" for name in names))
                    return source.replace(uri=str(rows))
        return source

    for root in roots.values():  # A task that cannot be read is reported before any set that names it.
        read_tasks(root)
    local = spec.map_environments(lambda each: each.replace(harbor=each.harbor and str(roots[each.harbor])))
    return local.replace(data=spec.data.map_sources(as_rows))
