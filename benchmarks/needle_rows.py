"""Writes the rows of needles.yaml into a folder. It runs in TRL's Python environment, which has reasoning-gym."""

import json
import sys
from pathlib import Path

import reasoning_gym

ROWS = 64  # Each of the two sets has this many rows.
STATEMENTS = 3


def lines_of(task: str, count: int, **settings: int) -> list[str]:
    drawn = reasoning_gym.create_dataset(task, size=count, seed=0, **settings)
    return [json.dumps({"question": item["question"], "answer": item["answer"]}) + "\n" for item in drawn]


def main(folder: Path, hard_rows: int) -> None:
    """The training set also gets `hard_rows` words to spell backward, which is too hard for the model."""
    rows = lines_of("needle_haystack", 2 * ROWS, min_num_statements=STATEMENTS, max_num_statements=STATEMENTS)
    hard = lines_of("spell_backward", hard_rows) if hard_rows else []
    (folder / "train.jsonl").write_text("".join(rows[:ROWS] + hard))
    (folder / "validation.jsonl").write_text("".join(rows[ROWS:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
