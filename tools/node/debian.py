"""Debian root file systems, for the guest and for the images' bases."""

import hashlib
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from tools.programs import TOOLS, program

FOLDER = TOOLS / "node"
SUITE = "bookworm"
PYTHON = "python3.11"  # the suite's


def bootstrap(root: Path, packages: Sequence[str]) -> None:
    """Its mounts are in a namespace of their own, and end with it."""
    options = ["--quiet", "--mode=root", "--variant=apt", f"--include={','.join(packages)}"]
    subprocess.run(["unshare", "--mount", program("mmdebstrap"), *options, SUITE, root], check=True)


def cached(name: str, recipe: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills. It is made again only when the repr of `recipe` changes."""
    folder = FOLDER / name
    stamp = folder / "recipe"
    digest = hashlib.sha256(repr((SUITE, recipe)).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        stamp.write_text(digest)
    return folder
