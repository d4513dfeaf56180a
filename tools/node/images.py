"""Builds the operator and trainer images from their Dockerfiles with buildah, on base images that are made here."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tools.node.debian import FOLDER, PYTHON, bootstrap, cached
from tools.programs import ROOT, TOOLS, VLLM, program

PUSHED = FOLDER / "registry"  # Each pushed image has a subfolder here, with manifest.json and the layers by digest.
PAUSE = "pause"
_PACKAGES = ("ca-certificates", "python3-venv", "libstdc++6", "libgomp1", "libnuma1")
_CERTIFICATES = "/etc/ssl/certs"
_VLLM_ENVIRONMENT = "opt/venv"
# The guest would take minutes to pull these files. The two libraries need AVX-512, which QEMU does not emulate.
_UNUSED = ("torch/test", "vllm/_C.abi3.so", "vllm/_C_AVX512.abi3.so")


def build_all() -> dict[str, str]:
    """Builds the images, and returns their tags. A tag changes with its image, so the node pulls each new build."""
    python = (cached("python-base", _PACKAGES, _make_python_base) / "id").read_text()
    vllm = (
        cached("vllm-base", (python, VLLM, _UNUSED), lambda folder: _make_vllm_base(folder, python)) / "id"
    ).read_text()
    images = {
        PAUSE: python,
        "debian": python,  # The example's Harbor task names this image.
        "rljob-operator": _build("operator/Dockerfile", python),
        "rljob-trainer": _build("trainer_image/Dockerfile", vllm),
    }
    for name, image in images.items():
        cached(f"{PUSHED.name}/{name}", image, lambda folder, image=image: _push(image, folder))  # type: ignore[misc]
    return {name: f"id-{image[:12]}" for name, image in images.items()}


def _buildah(*arguments: str | Path) -> str:
    """Runs buildah and returns its output. Its mounts are in a private namespace, and vanish when it exits."""
    storage = [f"--root={FOLDER / 'storage'}", f"--runroot={FOLDER / 'run'}", "--storage-driver=overlay"]
    command = ["unshare", "--mount", program("buildah"), *storage, *arguments]
    return subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()


def _run_options() -> list[str]:
    """Returns buildah's options for running commands in an image.

    A chroot needs no daemon, and the host's certificates let the build reach the host's package index.
    """
    return ["--isolation=chroot", f"--volume={_CERTIFICATES}:{_CERTIFICATES}:ro"]


def _commit(container: str, folder: Path, *configuration: str) -> None:
    _buildah("config", *configuration, container)
    (folder / "id").write_text(_buildah("commit", "--quiet", "--rm", container, folder.name))


def _make_python_base(folder: Path) -> None:
    """Builds a stand-in for the official Python image. Its command sleeps, so it also serves as the pause image."""
    bootstrap(folder / "root", _PACKAGES)
    container = _buildah("from", "scratch")
    _buildah("add", "--quiet", container, folder / "root", "/")
    shutil.rmtree(folder / "root")
    variables = ["PATH=/usr/local/bin:/usr/bin:/bin", f"SSL_CERT_FILE={_CERTIFICATES}/ca-certificates.crt"]
    _commit(
        container, folder, '--cmd=sh -c "trap exit TERM; sleep infinity & wait"', *(f"--env={v}" for v in variables)
    )


def _make_vllm_base(folder: Path, python: str) -> None:
    """Builds a stand-in for vLLM's image, with uv and the CPU build of vLLM that the other tests run."""
    program("vllm")
    packages = TOOLS / "vllm" / "lib" / PYTHON / "site-packages"
    if not packages.is_dir():
        sys.exit(f"The images have {PYTHON}, and so must .venv and .tools/vllm. Remove them, and set PYTHON={PYTHON}.")
    _compile(packages)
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
    run(*pip, "uninstall", "--yes", "triton")  # Triton takes a gigabyte, and never runs on a CPU.
    run("rm", "-r", *(f"{environment}/lib/{PYTHON}/site-packages/{path}" for path in _UNUSED))
    _commit(container, folder, f"--env=PATH={environment}/bin:/usr/local/bin:/usr/bin:/bin")


def _compile(packages: Path) -> None:
    """Writes bytecode that stays valid in an image. A pod cannot cache its own, because its root is read-only.

    Bytecode names its source's time, rounded down to a second, and `buildah add` rounds to the nearest second.
    """
    for source in packages.rglob("*.py"):
        os.utime(source, (second := int(source.stat().st_mtime), second))
    compileall.compile_dir(packages, quiet=2, workers=0)


def _build(dockerfile: str, base: str) -> str:
    options = ["--quiet", "--layers", "--pull-never", f"--build-arg=BASE={base}", f"--file={dockerfile}"]
    return _buildah("build", *_run_options(), *options, ".").split()[-1]


def _push(image: str, folder: Path) -> None:
    """Writes an image into `folder` uncompressed, because an emulated processor is slow to decompress layers."""
    _buildah("push", "--quiet", "--disable-compression", image, f"dir:{folder}")


if __name__ == "__main__":
    print(build_all())
