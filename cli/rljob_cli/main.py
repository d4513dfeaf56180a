"""Parses the arguments of the `rljob` command, runs the subcommand, and turns errors into exit statuses."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rljob_api import pod
from rljob_api.buckets import is_address, with_addresses
from rljob_api.errors import InputError, JobError
from rljob_api.redact import printable
from rljob_trainer.base.disk import out_of_space


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="rljob",
        description="Post-train language models with RLJob manifests, on this machine or in a Kubernetes cluster.",
    )
    root.add_argument("--version", action="version", version=version("rljob"))
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def overrides(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="spec.path=value",
            help="override a field of the manifest with a YAML value; may be repeated",
        )

    def hardware(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--gpu-memory",
            type=float,
            metavar="GIB",
            help="plan for GPUs with this much memory (default: this machine's GPU, or else 80)",
        )
        sub.add_argument(
            "--gpus-per-node",
            type=int,
            metavar="N",
            help="plan for nodes with this many GPUs (default: 8, or more if one pod of the job needs more)",
        )

    def command(name: str, handler: str, summary: str, *, manifest: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(handler=handler)
        if manifest:
            sub.add_argument(
                "file", type=Path, metavar="FILE", help="a YAML manifest, which may hold several documents"
            )
            overrides(sub)
        return sub

    def data_file(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("file", metavar="FILE", help="the path, glob pattern or URL of a data file")
        sub.add_argument(
            "--column",
            action="append",
            default=[],
            metavar="prompt=question",
            help="say which column has a role, such as prompt or answer; may be repeated",
        )

    sub = command("init", "init:init", "Print a commented manifest for a data file.")
    data_file(sub)
    sub.add_argument("--validation", metavar="FILE", help="a data file to use as the validation set")
    sub.add_argument("--model", default="Qwen/Qwen2.5-1.5B-Instruct", help="the model to train (default: %(default)s)")

    command("validate", "manifests:validate", "Check a manifest's fields, without a cluster.", manifest=True)

    sub = command(
        "render", "manifests:render", "Print the Kubernetes objects that a manifest would create.", manifest=True
    )
    sub.add_argument(
        "--image", default="rljob-trainer", help="the trainer image to show in the pods (default: %(default)s)"
    )

    sub = command("plan", "plan:plan", "Estimate whether a manifest's jobs fit in memory.", manifest=True)
    hardware(sub)
    sub.add_argument("--json", action="store_true", help="print a line of JSON for each job")

    sub = command("selftest", "selftest:selftest", "Check and time this machine's GPUs, or its CPU.")
    sub.add_argument("--output", "-o", type=Path, metavar="FILE", help="also write the JSON report to this file")
    sub.add_argument(
        "--gpus", type=int, metavar="N", help="test this many GPUs, and fail if there are fewer (default: all)"
    )

    sub = command("check", "check:check", "Try a manifest's data, prompt and rewards, with no GPU.", manifest=True)
    hardware(sub)
    sub.add_argument("--all", action="store_true", help="read every row, even of a large data set")

    for name, handler, summary, output in (
        (
            "run",
            "run:run",
            "Run a manifest on this machine, with no cluster.",
            "the folder or the s3:// or gs:// address for checkpoints and metrics; give it again to resume",
        ),
        (
            "eval",
            "run:evaluate",
            "Score a manifest's model on its validation sets, without training.",
            "the folder or the address for the scores and the model's answers",
        ),
    ):
        sub = command(name, handler, summary, manifest=True)
        sub.add_argument("--output", "-o", required=True, metavar="DIR|URI", help=output)
        sub.add_argument("--metrics-port", type=int, metavar="PORT", help="serve /metrics on this loopback port")

    sub = command("data", "data:data", "Print a data file's rows as the trainer reads them.")
    data_file(sub)
    sub.add_argument(
        "--sft",
        action="store_true",
        help="read the rows as SFT does, and print their messages and the indices of the messages that are trained on",
    )

    sub = command("score", "score:score", "Print the reward of each row of a file of completions.")
    sub.add_argument(
        "file", metavar="ROWS", help="a data file with a column named completion, and the columns that the rewards read"
    )
    which = sub.add_mutually_exclusive_group(required=True)
    which.add_argument("--reward", choices=["math", "exactMatch"], help="score with this built-in reward")
    which.add_argument("--manifest", type=Path, metavar="FILE", help="score with the rewards of this manifest")
    overrides(sub)
    sub.add_argument(
        "--dataset",
        metavar="NAME",
        help="use this set's rewards (default: the row's dataset column, or else the set that the stop rule watches)",
    )
    sub.add_argument(
        "--json", action="store_true", help="also print each reward term's score, and whether the completion is correct"
    )

    def in_cluster(sub: argparse.ArgumentParser, *, reads_volume: bool = False) -> argparse.ArgumentParser:
        sub.add_argument("--namespace", "-n", help="the Kubernetes namespace (default: kubectl's current namespace)")
        sub.add_argument("--context", help="the kubeconfig context (default: kubectl's current context)")
        if reads_volume:
            sub.add_argument(
                "--image", help="the image of the pod that reads the job's volume; it needs Python 3.10 or later"
            )
        return sub

    sub = in_cluster(command("watch", "watch:watch", "Follow an RLJob or RLSweep in a cluster until it ends."))
    sub.add_argument("name", metavar="NAME", help="the name of an RLJob or RLSweep")

    sub = in_cluster(
        command("fetch", "fetch:fetch", "Download a job's best model from a cluster or a bucket."), reads_volume=True
    )
    sub.add_argument(
        "name", metavar="NAME|URI", help="an RLJob, an RLSweep for its best trial, or the address of a run in a bucket"
    )
    sub.add_argument("--output", "-o", type=Path, metavar="DIR", help="the folder to create (default: NAME)")
    what = sub.add_mutually_exclusive_group()
    what.add_argument("--step", type=int, metavar="N", help="download the model of this step instead of the best step")
    what.add_argument("--all", action="store_true", help="download the whole run folder, which `rljob run` can resume")

    sub = in_cluster(command("logs", "logs:logs", "Print the log of each attempt of a cluster job."), reads_volume=True)
    sub.add_argument("name", metavar="NAME|URI", help="the name of an RLJob, or the address of a run in a bucket")
    sub.add_argument(
        "--follow",
        "-f",
        action="store_true",
        help="follow the logs of the job's current pods instead, including the vLLM pods",
    )

    sub = in_cluster(
        command("clean", "clean:clean", "List the PersistentVolumeClaims that deleted jobs have left behind.")
    )
    sub.add_argument("--yes", action="store_true", help="delete the listed claims, with the checkpoints on them")

    sub = command("report", "report.command:report", "Write one HTML page that shows or compares runs.")
    in_cluster(sub, reads_volume=True)
    sub.add_argument(
        "folders", nargs="+", metavar="DIR|NAME|URI", help="run folders, names of cluster jobs, or runs in a bucket"
    )
    sub.add_argument("--port", type=int, metavar="PORT", help="with --live, the loopback port (default: a free one)")
    where = sub.add_mutually_exclusive_group()
    where.add_argument("--live", action="store_true", help="serve the page on loopback, and keep it current")
    where.add_argument(
        "--output",
        "-o",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    )

    sub = command("import", "nemo:convert", "Turn another trainer's config into an RLJob.")
    sub.add_argument("source", choices=["nemo"], help="the trainer that the config is for; nemo is NeMo-RL")
    sub.add_argument("file", type=Path, metavar="FILE", help="the config to convert")
    return root


def _refuse_address(output: object) -> None:
    """Refuses a URL as an output that must be local, because the path s3://bucket would create a folder `s3:`."""
    if isinstance(output, Path) and is_address(f"{output}/"):
        raise InputError(
            f"--output must be on this machine, and not an address with {str(output).partition(':')[0]}://. Sending a"
            " model elsewhere is for spec.export.uri."
        )


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    logging.basicConfig(format="rljob: %(message)s")
    module, _, function = arguments.handler.partition(":")
    try:
        _refuse_address(getattr(arguments, "output", None))
        if isinstance(manifest := getattr(arguments, "manifest", getattr(arguments, "file", None)), Path):
            os.environ[pod.MANIFEST_FOLDER] = str(manifest.resolve().parent)
        status = getattr(importlib.import_module(f"rljob_cli.{module}"), function)(arguments)
        sys.stdout.flush()
        return int(status or 0)
    except JobError as error:
        print(printable(with_addresses(f"rljob: {error}")), file=sys.stderr)
        return error.exit_status
    except ModuleNotFoundError as error:
        print(f"rljob: this needs {error.name}, which comes with the extra rljob[trainer].", file=sys.stderr)
    except BrokenPipeError:  # The reader of the output, such as `head`, has read all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(printable(f"rljob: {out_of_space(error, Path('a file'), advice='') or error}"), file=sys.stderr)
    except KeyboardInterrupt:
        print("rljob: interrupted.", file=sys.stderr)
    return 1
