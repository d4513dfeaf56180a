"""What runs in a reader pod. It is sent as text, so it needs only Python's standard library, of any image."""

import json
import os
import re
import sys
from pathlib import Path

BLOCK_BYTES = 2**20


def newest_run(root: Path, name: str) -> str | None:
    """The folder of the last job that had this name."""
    markers = [path for path in root.glob("*/job.json") if re.fullmatch(f"{name}-[0-9a-f]{{8}}", path.parent.name)]
    return max(markers, key=os.path.getmtime).parent.name if markers else None


def listing(folder: Path) -> list[tuple[str, int, float]]:
    """Each file's path, size and time, without drafts."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if not name.endswith(".partial")):
            if path.is_file():
                details = path.stat()
                files.append((path.relative_to(folder).as_posix(), details.st_size, details.st_mtime))
    return sorted(files)


def send(folder: Path, spans: list[tuple[str, int, int]]) -> None:
    """The bytes of each path, from a start to an end, with nothing between them."""
    for name, start, end in spans:
        with (folder / name).open("rb") as file:
            file.seek(start)
            while start < end:
                block = file.read(min(BLOCK_BYTES, end - start))
                if not block:
                    sys.exit(f"{name} has become shorter.")
                start += len(block)
                sys.stdout.buffer.write(block)


def main(action: str, subject: str, spans: str = "[]") -> None:
    root = Path(os.environ["RLJOB_STORAGE"])
    if action == "find":
        print(json.dumps(newest_run(root, subject)))
    elif action == "list":
        print(json.dumps(listing(root / subject)))
    else:
        send(root / subject, json.loads(spans))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
