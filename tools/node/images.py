"""Both images, built by buildah from our Dockerfiles, on bases that are made here."""

import compileall
import shutil
import subprocess
import sys
from pathlib import Path

from tools.node.debian import FOLDER, PYTHON, bootstrap, cached
from tools.programs import ROOT, TOOLS, VLLM, program

PUSHED = FOLDER / "registry"  # a folder for each image, with manifest.json and the layers by digest
PAUSE = "pause"
_PACKAGES = ("ca-certificates", "python3-venv", "libstdc++6", "libgomp1", "libnuma1")
_CERTIFICATES = "/etc/ssl/certs"
_VLLM_ENVIRONMENT = "opt/venv"


def build_all() -> dict[str, str]:
    """Returns the tag of each image. It changes with the image, so that the node pulls what is new."""
    python = (cached("python-base", _PACKAGES, _make_python_base) / "id").read_text()
    vllm = (cached("vllm-base", (python, VLLM), lambda folder: _make_vllm_base(folder, python)) / "id").read_text()
    images = {
        PAUSE: python,
        "rljob-operator": _build("operator/Dockerfile", python),
        "rljob-trainer": _build("trainer_image/Dockerfile", vllm),
    }
    for name, image in images.items():
        cached(f"{PUSHED.name}/{name}", image, lambda folder, image=image: _push(image, folder))  # type: ignore[misc]
    return {name: f"id-{image[:12]}" for name, image in images.items()}


def _buildah(*arguments: str | Path) -> str:
    """Its mounts are in a namespace of their own, and end with it."""
    storage = [f"--root={FOLDER / 'storage'}", f"--runroot={FOLDER / 'run'}", "--storage-driver=overlay"]
    command = ["unshare", "--mount", program("buildah"), *storage, *arguments]
    return subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()


def _run_options() -> list[str]:
    """A chroot needs no daemon. The host's certificates are those by which it reaches its package index."""
    return ["--isolation=chroot", f"--volume={_CERTIFICATES}:{_CERTIFICATES}:ro"]


def _commit(container: str, folder: Path, *configuration: str) -> None:
    _buildah("config", *configuration, container)
    (folder / "id").write_text(_buildah("commit", "--quiet", "--rm", container, folder.name))


def _make_python_base(folder: Path) -> None:
    """In place of Python's image. It sleeps, and so serves as the pause image too."""
    bootstrap(folder / "root", _PACKAGES)
    container = _buildah("from", "scratch")
    _buildah("add", "--quiet", container, folder / "root", "/")
    shutil.rmtree(folder / "root")
    variables = ["PATH=/usr/local/bin:/usr/bin:/bin", f"SSL_CERT_FILE={_CERTIFICATES}/ca-certificates.crt"]
    _commit(
        container, folder, '--cmd=sh -c "trap exit TERM; sleep infinity & wait"', *(f"--env={v}" for v in variables)
    )


def _make_vllm_base(folder: Path, python: str) -> None:
    """In place of vLLM's image: uv, and the CPU build of vLLM that the other tests run."""
    program("vllm")
    packages = TOOLS / "vllm" / "lib" / PYTHON / "site-packages"
    if not packages.is_dir():
        sys.exit(f"The images have {PYTHON}, and so must .venv and .tools/vllm. Remove them, and set PYTHON={PYTHON}.")
    compileall.compile_dir(packages, quiet=2, workers=0)  # a pod's root is read-only
    container = _buildah("from", python)
    environment = f"/{_VLLM_ENVIRONMENT}"

    def run(*command: str) -> None:
        _buildah("run", *_run_options(), container, "--", *command)

    run("python3", "-m", "venv", "--without-pip", environment)
    _buildah("add", "--quiet", container, packages, f"{environment}/lib/{PYTHON}/site-packages")
    script = (TOOLS / "vllm" / "bin" / "vllm").read_text().partition("\n")[2]
    (folder / "vllm").write_text(f"#!{environment}/bin/python3\n{script}")
    _buildah("add", "--quiet", "--chmod=755", container, folder / "vllm", f"{environment}/bin/vllm")
    pip = [f"{environment}/bin/python3", "-m", "pip", "--quiet"]
    run(*pip, "install", "--no-cache-dir", f"--cert={_CERTIFICATES}/ca-certificates.crt", "uv")
    run(*pip, "uninstall", "--yes", "triton")  # a gigabyte, which a CPU never runs
    _commit(container, folder, f"--env=PATH={environment}/bin:/usr/local/bin:/usr/bin:/bin")


def _build(dockerfile: str, base: str) -> str:
    options = ["--quiet", "--layers", "--pull-never", f"--build-arg=BASE={base}", f"--file={dockerfile}"]
    return _buildah("build", *_run_options(), *options, ".").split()[-1]


def _push(image: str, folder: Path) -> None:
    """Uncompressed, since an emulated processor is slow to unzip."""
    _buildah("push", "--quiet", "--disable-compression", image, f"dir:{folder}")


if __name__ == "__main__":
    print(build_all())
