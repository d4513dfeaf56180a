"""Starts the supervisor in a sandbox pod, or copies it with a Python of its own into a pod whose image may have none.

The operator's image runs this module, so it imports only the standard library.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

SUPERVISOR = Path(__file__).with_name("supervisor.py")
# This program imports what the supervisor imports, and lists the files that its process has then loaded. The standard
# library imports encodings.idna only for the first connection, and warnings only for the first command.
_LIST_FILES = """
import encodings.idna, sys, warnings
exec(compile(open(sys.argv[1]).read(), sys.argv[1], "exec"), {"__name__": "supervisor"})
print(*{getattr(module, "__file__", None) or "" for module in sys.modules.values()}, sep="\\n")
print(*{line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")}, sep="\\n")
"""


def install(target: Path) -> None:
    """Writes `target`/loader, `target`/bin/python3, their libraries, and the part of the standard library in use."""
    listed = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _LIST_FILES, SUPERVISOR], capture_output=True, check=True
    )
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    own_standard = target / "lib" / standard.name
    (own_standard / "lib-dynload").mkdir(parents=True, exist_ok=True)
    copies = {SUPERVISOR: target / SUPERVISOR.name, Path(sys.executable).resolve(): target / "bin" / "python3"}
    for file in {Path(line).resolve() for line in listed.stdout.decode().splitlines() if os.path.isfile(line)}:
        if file.is_relative_to(standard):
            copies[file] = own_standard / file.relative_to(standard)
        elif file.name.startswith(("ld-linux", "ld-musl")):
            copies[file] = target / "loader"
        elif ".so" in file.name:
            copies[file] = target / "lib" / file.name
            # The loader looks for a library by a name with fewer version numbers, which is a link beside the file.
            for link in file.parent.glob(f"{file.name.partition('.so')[0]}.so*"):
                if link.resolve() == file:
                    copies[link] = target / "lib" / link.name
    for source, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)


def main() -> None:
    if sys.argv[1] == "install":
        install(Path(sys.argv[2]))
    else:
        os.execv(sys.executable, [sys.executable, "-I", "-S", str(SUPERVISOR), *sys.argv[1:]])
