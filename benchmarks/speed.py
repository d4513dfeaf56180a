"""`make bench`: rljob against TRL, with the same model, rows, batch, precision, threads and optimizer."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.measure import Measured, run_rljob, run_trl
from rljob_api import RLJob, pod
from rljob_api.inputs import Math, Reward, Source
from rljob_api.manifest import read_manifest
from rljob_cli.run import relative_to, write_config_maps
from rljob_trainer.chat import Chat
from rljob_trainer.environment import Environment
from rljob_trainer.model.hardware import compute_dtype, onednn_product, reuse_freed_memory
from tools.programs import ROOT

DEFAULTS = {
    "a": ROOT / "examples/quickstart.yaml",
    "b": ROOT / "examples/quickstart.yaml",
    "c": ROOT / "examples/rlhf.yaml",
}


def changed(job: RLJob, **spec: Any) -> RLJob:
    return job.but(spec=job.spec.but(**spec))


def without_validation(job: RLJob, steps: int) -> RLJob:
    return changed(job, max_steps=steps, stop=None, data=job.spec.data.but(validation=[]))


def load(workload: str, file: Path | None, settings: list[str], scratch: Path) -> RLJob:
    path = file or DEFAULTS[workload]
    manifest = read_manifest(path, settings)
    write_config_maps(manifest, scratch)
    spec = Environment({pod.CONFIG_MAPS: str(scratch)}).locate(
        relative_to(manifest.jobs[0].spec, path.resolve().parent)
    )
    if workload == "b" and not file and spec.grpo:
        data = spec.data.but(train=Source(uri=str(_sums(scratch))), prompt_template=None, system_prompt=None)
        grpo = spec.grpo.but(prompts_per_step=4, generations_per_prompt=8, max_new_tokens=96)
        spec = spec.but(
            data=data, grpo=grpo, rewards=[Reward(math=Math())], optimizer=spec.optimizer.but(learning_rate=1e-6)
        )
    if spec.reward_model:  # one file of starting weights, since each trainer would draw its own score head
        chat = Chat(spec.model)
        chat.choose_pad_for_scoring()
        torch.manual_seed(spec.seed)
        options = {"num_labels": 1, "pad_token_id": chat.tokenizer.pad_token_id}
        AutoModelForSequenceClassification.from_pretrained(spec.model.name, **options).save_pretrained(
            scratch / "start"
        )
        chat.tokenizer.save_pretrained(scratch / "start")
        spec = spec.but(model=spec.model.but(name=str(scratch / "start")))
    return changed(
        manifest.jobs[0].but(spec=spec),
        trainer=spec.trainer.but(gpus=int(torch.cuda.is_available()), replicas=1),
        generation=spec.generation.but(engine="transformers"),
        checkpoint=spec.checkpoint.but(every_steps=10**6, keep_best=0),  # TRL saves nothing either
        validation=spec.validation.but(at_start=False),
    )


def _sums(folder: Path) -> Path:
    draw = random.Random(0)
    with (path := folder / "sums.jsonl").open("w") as file:
        for _ in range(256):
            a, b, thing = draw.randint(2, 9), draw.randint(2, 9), draw.choice(["apples", "books", "coins", "pens"])
            question = f"A box holds {a} {thing}. How many {thing} are in {b} boxes? Explain, then give the number."
            print(json.dumps({"question": question, "answer": a * b}), file=file)
    return path


def matrix_rate(job: RLJob) -> float:
    """The best FLOP/s of a large product, by any route that the trainer has."""
    device = torch.device("cuda" if job.spec.trainer.gpus else "cpu")
    size, best = 8192 if device.type == "cuda" else 1536, 0.0
    a = torch.randn(size, size, device=device, dtype=compute_dtype(job.spec.model.dtype, device))
    for product in [torch.mm] if device.type == "cuda" else [torch.mm, onednn_product]:
        for _ in range(3):
            start = time.perf_counter()
            float([product(a, a)[0, 0] for _ in range(8)][-1])  # type: ignore[operator]
            best = max(best, 16 * size**3 / (time.perf_counter() - start))
    return best


def train_flops(job: RLJob, run: Measured) -> float:
    """Six for each weight and token that went through it. Attention's own products are left out."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.spec.model.name))
    body, head = model.base_model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()
    return float(6 * (body * run.mean("train", "computed_tokens") + head * run.mean("train", "computed_logits")))


def per_step(job: RLJob, steps: int, micro_batches: list[int]) -> tuple[dict[str, Any], int]:
    job = without_validation(job, steps)
    ours, rate = run_rljob(job), matrix_rate(job)
    peers = {size: run_trl(job, size) for size in micro_batches}
    best = min(peers, key=lambda size: peers[size].step_seconds)
    near = [peer for peer in peers.values() if peer.step_seconds <= 1.1 * peers[best].step_seconds]
    result = {
        "speed_ratio": peers[best].step_seconds / ours.step_seconds,
        "memory_ratio": ours.peak_bytes / min(peer.peak_bytes for peer in near),
        "rljob_seconds": {stage: ours.mean("timing", stage) for stage in ("total", "generate", "train", "other")},
        "rljob_tokens_per_second": ours.mean("train", "tokens") / ours.step_seconds,
        "rljob_gib": ours.peak_bytes / 2**30,
        "matrix_gflops": rate / 1e9,
        "share_of_matrix_rate": train_flops(job, ours) / ours.mean("timing", "train") / rate,
        "answer_tokens": [run.mean("rollout", "gen_tokens_mean") for run in (ours, peers[best])],
        "trl_by_micro_batch": {
            size: {"seconds": p.step_seconds, "gib": p.peak_bytes / 2**30} for size, p in peers.items()
        },
    }
    if job.spec.reward_model:
        result["losses"] = [[line["train"]["loss"] for line in run.lines] for run in (ours, peers[best])]
    return result, best


def to_threshold(job: RLJob, seeds: int, micro_batch: int) -> dict[str, Any]:
    """Steps and validations, without start-up. A run of maxSteps steps may not have got there."""
    jobs = [changed(job, seed=seed) for seed in range(seeds)]
    ours, theirs = zip(*((run_rljob(each), run_trl(each, micro_batch)) for each in jobs), strict=True)
    return {
        "speed_ratio": sum(run.total_seconds for run in theirs) / sum(run.total_seconds for run in ours),
        "steps_and_seconds": [[(run.lines[-1]["step"], run.total_seconds) for run in runs] for runs in (ours, theirs)],
    }


def scaling(job: RLJob, steps: int) -> dict[str, float]:
    job, grpo = without_validation(job, steps), job.spec.grpo
    assert grpo
    one, ten = (run_rljob(changed(job, grpo=grpo.but(prompts_per_step=n * grpo.prompts_per_step))) for n in (1, 10))
    return {"time_ratio": ten.step_seconds / one.step_seconds, "memory_ratio": ten.peak_bytes / one.peak_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="?", default="abc", help="a: short answers; b: long answers; c: reward model"
    )
    for workload in DEFAULTS:
        parser.add_argument(f"--{workload}", type=Path, metavar="MANIFEST")
    parser.add_argument("--set", action="append", default=[], metavar="spec.path=value")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--splits", type=int, nargs="+", default=[2, 4, 8], help="TRL's micro-batches a step, to try")
    parser.add_argument("--seeds", type=int, default=3, help="runs of (a) to the threshold")
    parser.add_argument("--no-scaling", action="store_true", help="skip (a) with ten times the prompts")
    options = parser.parse_args()
    reuse_freed_memory()

    def report(name: str, result: dict[str, Any]) -> None:
        print(
            name, json.dumps(json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))), flush=True
        )

    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            job = load(workload, getattr(options, workload), options.set, Path(scratch))
            grpo, pairs = job.spec.grpo, job.spec.reward_model
            batch = (
                grpo.prompts_per_step * grpo.generations_per_prompt if grpo else pairs.pairs_per_step if pairs else 0
            )
            result, micro_batch = per_step(job, options.steps, [batch // n for n in options.splits if batch % n == 0])
            report(f"({workload}) per step", result)
            if workload == "a" and not options.no_scaling:
                report("(a) with ten times the prompts", scaling(job, min(options.steps, 3)))
            if workload == "a" and options.seeds:
                report("(a) to the threshold", to_threshold(job, options.seeds, micro_batch))


if __name__ == "__main__":
    main()
