"""`make bench` compares rljob with TRL, on the same model, rows, batch, precision, threads and optimizer."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import Measured, Peer, run_rljob, run_trl
from benchmarks.workloads import DEFAULTS, changed, load, without_validation
from rljob_api import RLJob

COLOCATED_TRL = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_correction": False}


def figures(run: Measured, tokens: float | None = None) -> dict[str, Any]:
    return {
        "seconds": {"step": run.step_seconds} | {stage: run.mean("timing", stage) for stage in ("generate", "train")},
        "tokens_per_second": (tokens or run.mean("train", "tokens")) / run.step_seconds,
        "tokens_per_step": tokens or run.mean("train", "tokens"),
        "gib": run.peak_bytes / 2**30,
    }


def own_figures(job: RLJob, run: Measured) -> dict[str, Any]:
    return figures(run) | {
        "other_seconds": run.mean("timing", "other"),
        "tokens_with_a_gradient": run.mean("train", "scored_tokens" if job.spec.grpo else "tokens"),
        "publish_seconds": run.mean("timing", "publish"),
        "train_gflops": run.mean("performance", "flops_per_second") / 1e9,
    }


def per_step(job: RLJob, peers: list[Peer]) -> dict[str, Any]:
    ours = run_rljob(job)
    result: dict[str, Any] = {"rljob": own_figures(job, ours)}
    # rljob and TRL get the same preference pairs, so they train on the same number of tokens.
    tokens = ours.mean("train", "tokens") if job.spec.reward_model else None
    runs = [run_trl(job, peer) for peer in peers]
    best = min(runs, key=lambda run: run.step_seconds)
    near = [run for run in runs if run.step_seconds <= 1.1 * best.step_seconds]
    result |= {
        "trl_by_micro_batch": {peer.micro_batch: figures(run, tokens) for peer, run in zip(peers, runs, strict=True)},
        "speed_ratio": best.step_seconds / ours.step_seconds,
        "memory_ratio": ours.peak_bytes / min(run.peak_bytes for run in near),
    }
    if job.spec.reward_model:
        losses = zip(*([line["train"]["loss"] for line in run.lines] for run in (ours, best)), strict=True)
        result["largest_loss_difference"] = max(abs(a - b) for a, b in losses)
    return result


def scaling(job: RLJob, steps: int) -> dict[str, Any]:
    job = without_validation(job, steps)
    grpo = job.spec.grpo
    assert grpo
    one, ten = (run_rljob(changed(job, grpo=grpo.replace(prompts_per_step=n * grpo.prompts_per_step))) for n in (1, 10))
    ratios = {"time_ratio": ten.step_seconds / one.step_seconds, "memory_ratio": ten.peak_bytes / one.peak_bytes}
    return {"one": figures(one), "ten": figures(ten)} | ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="?",
        default="abc",
        help="the letters of the workloads to run (a: short answers; b: long answers; c: reward model)",
    )
    for workload in DEFAULTS:
        parser.add_argument(f"--{workload}", type=Path, metavar="MANIFEST")
    parser.add_argument("--set", action="append", default=[], metavar="spec.path=value")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument(
        "--splits",
        type=int,
        nargs="+",
        default=[2, 4, 8, 16],
        help="the numbers of micro-batches in a step to try for TRL",
    )
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="more settings for TRL")
    parser.add_argument(
        "--no-scaling", action="store_true", help="skip the run of workload (a) with ten times the prompts"
    )
    parser.add_argument(
        "--colocate",
        action="store_true",
        help="let both trainers generate with colocated vLLM, which must be installed in TRL's environment",
    )
    options = parser.parse_args()
    trl_settings = (COLOCATED_TRL if options.colocate else {}) | options.trl
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first is left out")

    def report(name: str, result: dict[str, Any]) -> None:
        print(
            name,
            json.dumps(json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))),
            flush=True,
        )

    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            job = load(workload, getattr(options, workload), options.set, Path(scratch), colocate=options.colocate)
            grpo = job.spec.grpo
            pairs = job.spec.reward_model
            batch = (
                grpo.prompts_per_step * grpo.generations_per_prompt if grpo else pairs.pairs_per_step if pairs else 0
            )
            if unknown := {reward.kind for reward in job.spec.rewards} - {"exactMatch", "math", "regex"}:
                parser.error(f"TRL's side has only exactMatch, math and regex rewards, not {', '.join(unknown)}")
            peers = [Peer(batch // n, trl_settings) for n in options.splits if batch % n == 0]
            if not peers:
                parser.error(f"none of --splits divides the {batch} sequences or pairs of a step")
            report(f"({workload}) per step", per_step(without_validation(job, options.steps), peers))
            if workload == "a" and not options.no_scaling:
                report("(a) with ten times the prompts", scaling(job, options.steps))


if __name__ == "__main__":
    main()
