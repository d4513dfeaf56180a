"""Time and memory to read, tokenize and check 100,000 and 1,000,000 rows, as a job does before it loads a model."""

import csv
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from rljob_api.manifest import parse_job
from tools import tiny


def load(model: Path, file: Path) -> tuple[float, float]:
    from rljob_trainer.data.datasets import load_prompts
    from rljob_trainer.rendering.renderer import Renderer

    job = tiny.policy_job(model)
    job["spec"]["data"] = {"train": {"uri": str(file)}}
    spec = parse_job(job).spec
    renderer = Renderer(spec.model)
    start = time.perf_counter()
    load_prompts(spec, renderer)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write(file: Path, count: int) -> None:
    words = tiny.WORDS
    rows = ((" ".join(words[at >> 4 * place & 15] for place in range(12)), at) for at in range(count))
    with file.open("w", newline="") as output:
        if file.suffix == ".csv":
            csv.writer(output).writerow(["question", "answer"])
            csv.writer(output).writerows(rows)
        else:
            output.writelines(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in rows)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        model = pool.submit(tiny.make_model, Path(folder, "model")).result()
        for suffix in sys.argv[1:] or ["jsonl", "csv"]:
            for count in (100_000, 1_000_000):
                write(file := Path(folder, f"rows.{suffix}"), count)
                seconds, megabytes = pool.submit(load, model, file).result()
                print(f"{count:>9,} rows of {suffix}: {seconds:.1f} s, {megabytes:.0f} MiB", flush=True)
