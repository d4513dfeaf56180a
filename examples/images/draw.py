"""Draws the pictures for docs/images.md, and writes train.jsonl and validation.jsonl beside this file.

Each picture has one shape, and the answer is a label that the model cannot know before it is trained.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 256
COLOURS = ("red", "green", "blue", "orange", "purple")
QUESTION = "Does this part pass the inspection? Answer yes or no."


def draw(chance: random.Random, is_round: bool) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    size = chance.randint(70, 150)
    left, top = (chance.randint(5, SIDE - size - 5) for _ in range(2))
    pen = ImageDraw.Draw(picture)
    (pen.ellipse if is_round else pen.rectangle)((left, top, left + size, top + size), chance.choice(COLOURS))
    return picture


def write(folder: Path, name: str, count: int) -> None:
    chance = random.Random(name)
    (folder / "pictures").mkdir(exist_ok=True)
    with (folder / f"{name}.jsonl").open("w") as rows:
        for number in range(count):
            is_round = number % 2 == 0
            path = f"pictures/{name}-{number}.png"
            draw(chance, is_round).save(folder / path)
            print(json.dumps({"prompt": QUESTION, "image": path, "answer": "yes" if is_round else "no"}), file=rows)


if __name__ == "__main__":
    write(Path(__file__).parent, "train", 48)
    write(Path(__file__).parent, "validation", 32)
