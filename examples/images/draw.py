"""Draws the pictures for docs/images.md, and writes train.jsonl and validation.jsonl beside this file.

Each picture has one shape, and the answer is a label that the model cannot know before it is trained.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 256
COLOURS = ("red", "green", "blue", "orange", "purple")
QUESTION = "Which bin does this part go into: 1, 2 or 3?"
CORNERS = (64, 4, 3)  # Circles go into bin 1, squares into bin 2, and triangles into bin 3.


def draw(chance: random.Random, corners: int) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    radius = chance.randint(45, 85)
    x, y = (chance.randint(radius, SIDE - radius) for _ in range(2))
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), corners, fill=chance.choice(COLOURS))
    return picture


def write(folder: Path, name: str, count: int) -> None:
    chance = random.Random(name)
    (folder / "pictures").mkdir(exist_ok=True)
    with (folder / f"{name}.jsonl").open("w") as rows:
        for number in range(count):
            shape = number % len(CORNERS)
            path = f"pictures/{name}-{number}.png"
            draw(chance, CORNERS[shape]).save(folder / path)
            print(json.dumps({"prompt": QUESTION, "image": path, "answer": str(shape + 1)}), file=rows)


if __name__ == "__main__":
    write(Path(__file__).parent, "train", 48)
    write(Path(__file__).parent, "validation", 36)
