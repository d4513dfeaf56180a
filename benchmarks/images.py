"""Compares a GRPO step on images with TRL's, and measures how the memory for reading data grows with the images.

Both trainers keep the vision tower frozen, and see each picture as one tile. Neither uses vLLM.
"""

import argparse
import json
import runpy
import tempfile
from pathlib import Path

from benchmarks.measure import Measured, Peer, run_rljob, run_trl_on
from rljob_api import RLJob
from rljob_api.base import Json
from rljob_api.manifest import parse_job
from rljob_trainer.text.renderer import Renderer
from tools.programs import ROOT, install
from tools.tiny import policy_job

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS = 4


def job_on(folder: Path, rows: int, steps: int) -> RLJob:
    runpy.run_path(str(ROOT / "examples/images/draw.py"))["write"](folder, "train", rows)
    train = {"configMap": None, "uri": str(folder / "train.jsonl")}
    return parse_job(
        policy_job(
            MODEL,
            data={"train": train, "validation": [], "shuffle": False, "maxImagePixels": 512**2},
            grpo={"promptsPerStep": PROMPTS, "generationsPerPrompt": 8, "maxNewTokens": 4},
            optimizer={"learningRate": 1e-6},
            maxSteps=steps,
        )
    )


def figures(run: Measured) -> Json:
    return {"step_seconds": round(run.step_seconds, 1), "peak_gib": round(run.peak_bytes / 2**30, 2)}


def against_trl(folder: Path, steps: int, splits: list[int]) -> Json:
    install(["trl"])
    job = job_on(folder, PROMPTS * steps, steps)
    ours = run_rljob(job)
    rows = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}], "image": str(folder / row["image"])}
        for row in map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    ]
    vision = Renderer(job.spec.model, job.spec.data.max_image_pixels).vision
    assert vision
    peers = [run_trl_on(job.spec, Peer(split), {"train": rows, "processor": vision.options}) for split in splits]
    theirs = min(peers, key=lambda run: run.step_seconds)
    speed = round(theirs.step_seconds / ours.step_seconds, 2)
    return {"speed": speed, "rljob": figures(ours), "trl": dict(zip(splits, map(figures, peers), strict=True))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--splits", type=int, nargs="*", default=[2, 8], help="the micro-batch sizes to try for TRL")
    parser.add_argument("--images", type=int, nargs="*", default=[1000, 10000], help="the sizes of data sets to read")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        found = against_trl(folder, options.steps, options.splits) if options.splits else {}
        peaks = {count: figures(run_rljob(job_on(folder, count, 1)))["peak_gib"] for count in options.images}
    print(json.dumps(found | {"peak_gib_by_images": peaks}))


if __name__ == "__main__":
    main()
