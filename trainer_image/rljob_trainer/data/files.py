"""From an address to plain local files."""

import glob
import gzip
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fsspec

from rljob_api.errors import InputError, JobError
from rljob_api.redact import redact

SCHEMES = ("https", "http", "s3", "hf", "file")


def local_files(uri: str) -> Iterator[tuple[Path, str]]:
    """Each file that `uri` names, in order, fetched and unzipped, with the name to show for it."""
    with tempfile.TemporaryDirectory(prefix="rljob-data-") as scratch:
        fetched = Path(scratch, "fetched")
        unzipped = Path(scratch, "unzipped")
        try:
            for path, name in _fetch(uri, fetched):
                with path.open("rb") as file:
                    zipped = file.read(2) == b"\x1f\x8b"
                if zipped:
                    with gzip.open(path) as source, unzipped.open("wb") as target:
                        shutil.copyfileobj(source, target)
                yield unzipped if zipped else path, redact(name)
        except FileNotFoundError:
            raise InputError(f"{redact(uri)}: no such file.") from None
        except IsADirectoryError:
            raise InputError(f"{redact(uri)} is a folder. Name its files with a glob, such as *.parquet.") from None
        except (PermissionError, gzip.BadGzipFile, EOFError) as error:
            raise InputError(redact(f"{uri} cannot be read: {error}.")) from None


def _fetch(uri: str, scratch: Path) -> Iterator[tuple[Path, str]]:
    scheme, remote, rest = uri.partition("://")
    if not remote or scheme == "file":
        pattern = rest or uri
        names = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if not names:
            raise FileNotFoundError(uri)
        yield from ((Path(name), name) for name in names)
        return
    if scheme not in SCHEMES:
        raise InputError(f"{redact(uri)}: data comes from a path, https://, s3:// or hf://, not from {scheme}://.")
    web = scheme.startswith("http")  # where a question mark starts a query, and is no glob
    try:
        system, path = fsspec.core.url_to_fs(uri)
        paths = sorted(system.glob(path)) if glob.has_magic(path) and not web else [path]
        if not paths:
            raise FileNotFoundError(uri)
        for remote_path in paths:
            system.get_file(remote_path, str(scratch))
            yield scratch, remote_path if web else f"{scheme}://{remote_path}"
    except (FileNotFoundError, PermissionError, ImportError):
        raise
    except Exception as error:  # each library has its own; all but a refusal may pass, and are worth another attempt
        refused = getattr(error, "status", None) in (401, 403) or "Credentials" in type(error).__name__
        raise (InputError if refused else JobError)(redact(f"{uri} cannot be fetched: {error}")) from None
