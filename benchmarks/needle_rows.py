"""Writes the rows of needles.yaml into a folder. It runs in TRL's Python environment, which has reasoning-gym."""

import json
import sys
from pathlib import Path

import reasoning_gym

ROWS = 64  # Each of the two sets has this many rows.
STATEMENTS = 3


def main(folder: Path) -> None:
    drawn = reasoning_gym.create_dataset(
        "needle_haystack", size=2 * ROWS, seed=0, min_num_statements=STATEMENTS, max_num_statements=STATEMENTS
    )
    rows = [json.dumps({"question": item["question"], "answer": item["answer"]}) + "\n" for item in drawn]
    (folder / "train.jsonl").write_text("".join(rows[:ROWS]))
    (folder / "validation.jsonl").write_text("".join(rows[ROWS:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
