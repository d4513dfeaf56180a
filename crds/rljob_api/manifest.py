"""Reading manifests offline, as the API server would."""

import base64
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from rljob_api.base import Json
from rljob_api.crd import field_names
from rljob_api.errors import InputError
from rljob_api.job import RLJob
from rljob_api.text import open_text

MAX_VALUES = 200_000
MAX_DEPTH = 64


@dataclass(frozen=True)
class Manifest:
    """The RLJobs of one file, and the files of its ConfigMaps by name."""

    jobs: list[RLJob]
    config_maps: dict[str, dict[str, bytes]]


def read_manifest(path: Path, settings: Sequence[str] = ()) -> Manifest:
    """The RLJobs and ConfigMaps of a file. Each `spec.path=value` is applied to every RLJob."""
    documents = read_documents(path)
    try:
        jobs = [
            parse_job(_with_settings(document, settings)) for document in documents if document.get("kind") == "RLJob"
        ]
        config_maps = dict(_config_map(document) for document in documents if document.get("kind") == "ConfigMap")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    names = [job.metadata.name for job in jobs]
    if not names:
        raise InputError(f"{path} has no document with kind: RLJob.")
    if len(set(names)) < len(names):
        raise InputError(f"{path} has two RLJobs named {max(names, key=names.count)}.")
    return Manifest(jobs, config_maps)


def read_documents(path: Path, *, keep_nulls: bool = False) -> list[Json]:
    try:
        with open_text(path) as file:
            loaded = [document for document in _yaml().load_all(file) if document is not None]
        checked = [_without_nulls(document, [MAX_VALUES]) for document in loaded]
        documents = loaded if keep_nulls else checked
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep.") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not all(isinstance(document, dict) for document in documents):
        raise InputError(f"{path}: each document must be a mapping, with apiVersion and kind.")
    return [
        item
        for document in documents
        for item in (document.get("items", []) if document.get("kind") == "List" else [document])
    ]


def parse_job(document: Json) -> RLJob:
    try:
        return RLJob.model_validate(document, by_name=False)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def explain(error: ValidationError) -> str:
    """An RLJob's faults, each after the path of its field."""
    return "; ".join(_explain(fault) for fault in error.errors())


def to_yaml(*documents: Any) -> str:
    yaml = _yaml()
    out = StringIO()
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.version = (1, 1)  # kubectl reads 1.1, in which a bare no or on is not text
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump_all(documents, out)
    return re.sub(r"(?m)^(\.\.\.\n)?%YAML 1\.1\n", "", out.getvalue()).removeprefix("---\n")


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _without_nulls(value: Any, budget: list[int], depth: int = 0) -> Any:
    """Drops null fields, as the API server does. The budget stops aliases that expand without end."""
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError(f"it has more than {MAX_VALUES} values")
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _without_nulls(item, budget, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item, budget, depth + 1) for item in value]
    return value


def _with_settings(document: Json, settings: Sequence[str]) -> Json:
    for setting in settings:
        path, equals, text = setting.partition("=")
        if not equals or not path:
            raise InputError(f"--set {setting}: write it as spec.path=value.")
        try:
            *parents, last = re.sub(r"\[(\d+)\]", r".\1", path).split(".")
            node: Any = document
            for key in parents:
                node = node[int(key)] if isinstance(node, list) else node.setdefault(key, {})
            node[int(last) if isinstance(node, list) else last] = _yaml().load(text)
        except YAMLError:
            raise InputError(f"--set {setting}: the value is not valid YAML. Put text in quotes.") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise InputError(f"--set {setting}: the manifest has no place {path}.") from None
    return dict(_without_nulls(document, [MAX_VALUES]))


def _config_map(document: Json) -> tuple[str, dict[str, bytes]]:
    try:
        name = document["metadata"]["name"]
        files = {key: text.encode() for key, text in document.get("data", {}).items()}
        files |= {key: base64.b64decode(text) for key, text in document.get("binaryData", {}).items()}
        if all(re.fullmatch(r"\.?[\w-][\w.-]*", part) for part in (name, *files)):
            return name, files
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise InputError("a ConfigMap needs a metadata.name, keys that are plain file names, and values that are text.")


def _explain(fault: Any) -> str:
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    what = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        near = difflib.get_close_matches(str(fault["loc"][-1]), field_names(fault["loc"][:-1]), n=1)
        what = f"unknown field (did you mean {near[0]}?)" if near else "unknown field"
    elif fault["type"] == "model_type":
        what = "must be a mapping, such as {}"
    elif fault["type"] != "missing" and isinstance(fault["input"], str | int | float):
        what += f", not {fault['input']!r:.60}"
    return f"{where}: {what}" if where else what
