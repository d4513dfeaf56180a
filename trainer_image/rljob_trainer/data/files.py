"""Turns a data set's URI into uncompressed local files."""

import glob
import gzip
import hashlib
import json
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from rljob_api.errors import InputError
from rljob_api.redact import redact
from rljob_trainer.base.disk import out_of_space
from rljob_trainer.base.fetching import VERSION_KEYS, fetching

SCHEMES = ("https", "http", "s3", "hf", "file")
SILENCE_SECONDS = 300  # A download may take any time, but fails after SILENCE_SECONDS without data.
_MOVE_SCRATCH = "Data is fetched and unzipped there. Set TMPDIR to move it."


@dataclass(frozen=True)
class _File:
    """Describes one of the files that a URI names."""

    path: str
    name: str  # Error messages call the file by `name`.
    remote: Any = None  # `remote` is the file's fsspec file system, or None for a local file.


def local_files(uri: str) -> Iterator[tuple[Path, str]]:
    """Yields each file that `uri` names, in order, fetched and unzipped, with its name for messages."""
    with tempfile.TemporaryDirectory(prefix="rljob-data-") as scratch, _explained(uri):
        unzipped = Path(scratch, "unzipped")
        for found in _list(uri):
            path = Path(scratch, "fetched") if found.remote else Path(found.path)
            if found.remote:
                with _fetching(uri):
                    found.remote.get_file(found.path, str(path))
            with path.open("rb") as file:
                zipped = file.read(2) == b"\x1f\x8b"
            if zipped:
                with gzip.open(path) as source, unzipped.open("wb") as target:
                    shutil.copyfileobj(source, target)
            yield unzipped if zipped else path, redact(found.name)


def fingerprint(uri: str) -> list[str]:
    """Returns a value that changes when the files change, without downloading them.

    If a server reports no version for a file, the value is different on every call.
    """
    with _explained(uri):
        return [f"{found.name} {_version(found)}" for found in _list(uri)]


def read_start(uri: str, size: int) -> bytes:
    """Returns the first `size` bytes of one file."""
    scheme, remote, rest = uri.partition("://")
    with _explained(uri):
        if not remote or scheme == "file":
            if not (path := Path(rest or uri)).is_file():
                raise FileNotFoundError(uri)
            with path.open("rb") as file:
                return file.read(size)
        options = {"block_size": 0} if scheme.startswith("http") else {}
        with _remote(uri) as (system, name), system.open(name, "rb", **options) as stream:
            start = bytearray()
            while len(start) < size and (block := stream.read(size - len(start))):
                start += block
            return bytes(start)


@contextmanager
def _remote(uri: str) -> Iterator[tuple[Any, str]]:
    """Yields the fsspec file system of an address, and the address's path in that file system."""
    scheme = uri.partition("://")[0]
    if scheme not in SCHEMES:
        raise InputError(f"{redact(uri)}: data comes from a path, https://, s3:// or hf://, not from {scheme}://.")
    with _fetching(uri):
        yield fsspec.core.url_to_fs(uri, **(_web_options() if scheme.startswith("http") else {}))


def _version(found: _File) -> str:
    if not found.remote:
        with open(found.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    try:
        details = found.remote.info(found.path)
    except Exception:  # If the failure is real, the download will report it.
        details = {}
    versions = [details[key] for key in VERSION_KEYS if details.get(key)]
    return repr([details.get("size"), *versions]) if versions else secrets.token_hex(8)


def _list(uri: str) -> list[_File]:
    scheme, remote, rest = uri.partition("://")
    if not remote or scheme == "file":
        pattern = rest or uri
        names = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if Path(pattern).is_dir():
            names = _saved_dataset(fsspec.filesystem("file"), pattern, uri)
        files = [_File(name, name) for name in names]
    else:
        web = scheme.startswith("http")  # In a web address, a question mark starts a query and is no glob.
        with _remote(uri) as (system, path):
            paths = sorted(system.glob(path)) if glob.has_magic(path) and not web else [path]
            if not web and paths == [path] and (uri.endswith("/") or not Path(path).suffix) and system.isdir(path):
                paths = _saved_dataset(system, path, uri)
        files = [_File(path, path if web else f"{scheme}://{path}", system) for path in paths]
    if not files:
        raise FileNotFoundError(uri)
    return files


def _saved_dataset(system: Any, folder: str, uri: str) -> list[str]:
    """Returns the data files in a folder that `datasets` wrote with save_to_disk, without the folder's caches."""
    folder = folder.rstrip("/")
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        listed = json.loads(system.cat_file(f"{folder}/state.json"))["_data_files"]
        return [f"{folder}/{Path(each['filename']).name}" for each in listed]
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        splits = ", ".join(json.loads(system.cat_file(f"{folder}/dataset_dict.json"))["splits"])
        raise InputError(f"{redact(uri)} holds the splits {splits:.200}. Name the folder of one of them.")
    raise InputError(f"{redact(uri)} is a folder. Name its files with a glob, such as *.parquet.")


def _web_options() -> dict[str, Any]:
    """Returns options for aiohttp, which by default limits a download to five minutes and ignores HTTPS_PROXY."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=60, sock_read=SILENCE_SECONDS)
    return {"client_kwargs": {"timeout": timeout, "trust_env": True}}


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{redact(uri)}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{redact(uri)} is a folder. Name its files with a glob, such as *.parquet.") from None
    except (PermissionError, gzip.BadGzipFile, EOFError) as error:
        raise InputError(redact(f"{uri} cannot be read: {error}.")) from None
    except OSError as error:
        raise out_of_space(error, Path(tempfile.gettempdir()), _MOVE_SCRATCH) or error from None


def _fetching(uri: str) -> AbstractContextManager[None]:
    return fetching(uri, Path(tempfile.gettempdir()), _MOVE_SCRATCH)
