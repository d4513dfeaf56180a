"""Tests each guard of a real sandbox, against files, variables and servers that the test itself sets up."""

import asyncio
import os
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from rljob_api import InputError
from rljob_api.sandbox import Sandbox as Settings
from rljob_trainer.workers.errors import SandboxLost
from rljob_trainer.workers.sandboxes import bubblewrap, runtime, supervisor
from rljob_trainer.workers.sandboxes.bubblewrap import Bubblewrap
from rljob_trainer.workers.sandboxes.client import Connection, Sandbox
from rljob_trainer.workers.sandboxes.pool import SandboxPool


@pytest.fixture
def make():
    """Yields a function that makes a sandbox with the given settings."""
    providers = []

    def made(**settings):
        providers.append(provider := Bubblewrap(Settings(**settings)))
        return Sandbox(asyncio.run(provider.open(None)))

    yield made
    for provider in providers:
        asyncio.run(provider.close())


def python(sandbox, source, timeout=20):
    return sandbox.run(["python3", "-c", source], timeout)


def test_commands_share_files_and_background_processes_and_report_as_a_terminal_would(make):
    sandbox = make()
    sandbox.write("data/é.txt", "héllo")
    assert sandbox.run("sleep 30 & cat data/é.txt - > copy", input="!").exit_code == 0
    assert (sandbox.read("/tmp/copy"), sandbox.read("copy", binary=True)) == ("héllo!", "héllo!".encode())
    assert "sleep" in sandbox.run("cat /proc/[0-9]*/comm").stdout
    assert str(sandbox.run("echo out; echo err >&2; exit 3")) == "out\nerr\n[Exit code 3]"
    assert sandbox.run(["no-such-program"]).exit_code == 127
    with pytest.raises(FileNotFoundError, match="nothing"):
        sandbox.read("nothing")


def test_in_async_code_the_methods_are_awaited_and_run_side_by_side(make):
    sandbox = make()

    async def main():
        waiting = sandbox.run("until [ -e go ]; do sleep 0.01; done; cat go")
        await sandbox.write("draft", "went")
        await sandbox.run("mv draft go")
        return (await waiting).stdout

    assert asyncio.run(main()) == "went"


def test_a_sandbox_sees_no_file_variable_or_process_of_the_job_and_nothing_of_another_sandbox(
    make, tmp_path, monkeypatch
):
    (tmp_path / "checkpoint").write_text("weights")
    monkeypatch.setenv("HARMLESS_LOOKING", "of the job")
    first, second = make(), make()
    first.run("echo left > /tmp/trace; echo left > /dev/shm/trace; echo left > /trace")
    assert second.run(["cat", tmp_path / "checkpoint", __file__, "/tmp/trace", "/dev/shm/trace", "/trace"]).stdout == ""
    assert {line.partition("=")[0] for line in second.run(["env"]).stdout.split()} <= {"PATH", "HOME", "LANG", "PWD"}
    assert python(second, "import os; print(sum(map(str.isdigit, os.listdir('/proc'))))").stdout == "2\n"
    assert python(second, "import os, sys; print(os.access(os.path.dirname(os.__file__), os.W_OK))").stdout == "False\n"


@pytest.mark.parametrize(("network", "connects"), [("none", False), ("open", True)])
def test_only_an_open_sandbox_reaches_a_server(make, network, connects):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = python(make(network=network), f"import socket; socket.create_connection({server.getsockname()}, 5)")
    assert (result.exit_code == 0) == connects


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("import time; time.sleep(20)", "time"),
        ("import time\nend = time.time() + 20\nwhile time.time() < end: print('y' * 999)", "time"),
        ("import time; held = b'x' * (300 << 20); time.sleep(20)", "memory"),
        ("import os, time; os.fork(); os.fork(); held = b'x' * (50 << 20); time.sleep(20)", "memory"),
        (
            "import _thread, time\nfor _ in range(600): _thread.start_new_thread(time.sleep, (20,))\ntime.sleep(20)",
            "processes",
        ),
    ],
)
def test_a_program_is_killed_at_a_limit_and_the_sandbox_goes_on(make, source, limit):
    sandbox = make(memory="128Mi")
    result = python(sandbox, source, 0.3 if limit == "time" else 15)
    assert (result.limit, result.exit_code) == (limit, 137)
    assert len(result.stdout) <= 2**20
    assert sandbox.run("echo alive").stdout == "alive\n"


def test_processes_that_share_their_memory_are_charged_for_it_once(make):
    source = "import os, time; held = b'x' * (60 << 20); os.fork(); os.fork(); time.sleep(0.3)"
    assert python(make(memory="128Mi"), source).limit is None


def test_the_disk_the_output_and_the_cores_are_limited(make, monkeypatch):
    monkeypatch.setattr(bubblewrap, "DISK_BYTES", 2**20)
    sandbox = make(cpus=1)
    assert "No space left" in sandbox.run("head -c 2000000 /dev/zero > big").stderr
    assert sandbox.run("echo > /dev/new").exit_code
    result = sandbox.run("head -c 3000000 /dev/zero")
    assert (len(result.stdout), result.is_cut, result.exit_code) == (2**20, True, 0)
    assert sandbox.run("nproc").stdout == "1\n"


def test_a_program_can_neither_end_nor_read_nor_hang_the_supervisor(make):
    sandbox = make()
    sandbox.run("for signal in KILL INT TERM STOP; do kill -$signal 1; done; mkfifo pipe")
    assert sandbox.run("cat /proc/1/environ /proc/1/fd/0").stdout == ""
    with pytest.raises(OSError, match="Not a plain file"):
        sandbox.read("pipe")


def test_a_caller_needs_the_key_and_is_not_held_up_by_one_that_says_nothing(make):
    connection = make()._connection
    for changes in ({"key": "another"}, {"instance": "an earlier one"}):
        with pytest.raises(SandboxLost):
            asyncio.run(replace(connection, **changes).greet())
    with socket.create_connection((connection.host, connection.port)):
        assert asyncio.run(connection.greet())


def test_ending_a_sandbox_ends_all_of_its_processes():
    async def main():
        pool = SandboxPool(Bubblewrap(Settings()), 1)
        async with pool.borrow() as sandbox:
            await sandbox.run(["sh", "-c", "setsid sleep 31.5 &"], 5)
            await sandbox.run(["sh", "-c", "until grep -qs sleep /proc/[0-9]*/comm; do :; done"], 5)
            return [each for each in psutil.Process().children(recursive=True) if "31.5" in each.cmdline()]

    (sleeper,) = asyncio.run(main())
    assert not psutil.wait_procs([sleeper], 10)[1] or sleeper.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("script", "cause"), [(None, "bwrap is not on PATH"), ("echo no namespaces >&2", "no namespaces")]
)
def test_without_a_working_bubblewrap_nothing_runs(make, tmp_path, monkeypatch, script, cause):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=f"{cause}.*never runs outside a sandbox"):
        make()


def test_the_supervisor_refuses_to_run_outside_a_process_namespace():
    done = subprocess.run([sys.executable, supervisor.__file__, "1", "0"], capture_output=True, text=True)
    assert "needs a process namespace of its own" in done.stderr


def test_the_copied_runtime_serves_in_a_root_that_has_no_python_and_no_library(tmp_path):
    runtime.install(tmp_path)
    python = ["/r/loader", "--library-path", "/r/lib", "/r/bin/python3", "-I", "-S", "/r/supervisor.py"]
    bare = ["bwrap", "--unshare-all", "--share-net", "--as-pid-1", "--die-with-parent", "--proc", "/proc"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [*bare, "--ro-bind", tmp_path, "/r", *python, str(2**30), str(listener.fileno())]
        variables = {supervisor.KEY_VARIABLE: "key", "PATH": os.environ["PATH"]}
        process = subprocess.Popen(words, env=variables, pass_fds=[listener.fileno()])
        connection = Connection(*listener.getsockname(), "key")
    with process, socket.create_server(("127.0.0.1", 0)) as server:
        try:
            assert Sandbox(connection).run([*python[:6], "-c", "print(6 * 7)"]).stdout == "42\n"
            assert asyncio.run(connection.reaches(*server.getsockname()))
        finally:
            process.kill()
