"""The command line."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rljob_api.errors import JobError


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="rljob", description="Reinforcement-learning post-training, as an RLJob.")
    root.add_argument("--version", action="version", version=version("rljob"))
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: str, summary: str, *, manifest: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(handler=handler)
        if manifest:
            sub.add_argument("file", type=Path, metavar="FILE", help="a manifest, which may hold several documents")
            sub.add_argument("--set", action="append", default=[], metavar="spec.path=value", help="the value is YAML")
        return sub

    def data_file(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("file", metavar="FILE", help="a path, glob or address")
        sub.add_argument("--column", action="append", default=[], metavar="prompt=question", help="name a column")

    sub = command("init", "init:init", "Print a commented manifest for a data file.")
    data_file(sub)
    sub.add_argument("--validation", metavar="FILE", help="the validation set")
    sub.add_argument("--model", default="Qwen/Qwen2.5-1.5B-Instruct")

    command("validate", "manifests:validate", "Check a manifest offline.", manifest=True)

    sub = command("render", "manifests:render", "Print the objects that a manifest would create.", manifest=True)
    sub.add_argument("--image", default="rljob-trainer")

    sub = command("plan", "plan:plan", "Say what fits in memory, from the model's configuration.", manifest=True)
    sub.add_argument("--gpu-memory", type=float, metavar="GIB", help="by default this machine's GPU, or else 80")
    sub.add_argument("--json", action="store_true", help="print a line of JSON for each job")

    sub = command("selftest", "selftest:selftest", "Check and time this machine's GPUs, or its CPU.")
    sub.add_argument("--output", "-o", type=Path, metavar="FILE", help="also write the JSON report here")
    sub.add_argument("--gpus", type=int, metavar="N", help="test this many, and fail without them; by default all")

    sub = command("run", "run:run", "Run a manifest here, with no cluster.", manifest=True)
    sub.add_argument("--output", "-o", type=Path, required=True, metavar="DIR", help="the same DIR resumes")
    sub.add_argument("--metrics-port", type=int, metavar="PORT", help="serve /metrics on this loopback port")

    data_file(command("data", "data:data", "Print a data file's rows as the trainer reads them."))

    sub = command("score", "data:score", "Print the reward of each JSON line of completion and answer.")
    sub.add_argument("file", metavar="FILE")
    sub.add_argument("--reward", required=True, choices=["math", "exactMatch"])

    sub = command("watch", "watch:watch", "Follow an RLJob in a cluster until it ends.")
    sub.add_argument("name", metavar="NAME")
    sub.add_argument("--namespace", "-n")
    sub.add_argument("--context")

    sub = command("report", "report:report", "Write one HTML page that shows or compares runs.")
    sub.add_argument("folders", type=Path, nargs="+", metavar="DIR")
    sub.add_argument("--output", "-o", type=Path, default=Path("report.html"), metavar="FILE")

    sub = command("import", "nemo:convert", "Turn another trainer's config into an RLJob.")
    sub.add_argument("source", choices=["nemo"])
    sub.add_argument("file", type=Path, metavar="FILE")
    return root


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    logging.basicConfig(format="rljob: %(message)s")
    module, _, function = arguments.handler.partition(":")
    try:
        status = getattr(importlib.import_module(f"rljob_cli.{module}"), function)(arguments)
        sys.stdout.flush()
        return int(status or 0)
    except JobError as error:
        print(f"rljob: {error}", file=sys.stderr)
        return error.exit_status
    except ModuleNotFoundError as error:
        print(f"rljob: this needs {error.name}, which comes with the extra rljob[trainer].", file=sys.stderr)
    except BrokenPipeError:  # the reader, such as head, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        print("rljob: interrupted.", file=sys.stderr)
    return 1
