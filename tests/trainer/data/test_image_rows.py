"""Reads images from data files, in the forms that users have them, and refuses the bad ones."""

import base64
import csv
import json
import struct
import zlib

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from rljob_api import InputError
from rljob_api.manifest import parse_job
from rljob_trainer.base import image_files
from rljob_trainer.base.image_files import as_image, decoded
from rljob_trainer.base.images import readable
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.orchestrator.algorithms import encoders_of
from rljob_trainer.text.renderer import Renderer
from tests.trainer.vision import file_of, image, picture
from tools.tiny import dpo_job, policy_job, sft_job

PNG = file_of(picture(1))
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
ASKED = {"type": "text", "text": "What?"}
SHOWN = f"<image {image(1).name}>What?"


@pytest.fixture
def load(tmp_path, vision_model_of):
    """Returns a function that writes rows beside a.png, and loads them as a job's data."""
    (tmp_path / "a.png").write_bytes(PNG)

    def loaded(*rows, kind="jsonl", model=None, held_out=None, job=policy_job, **source):
        def written(name, rows):
            path, rows = tmp_path / f"{name}.{kind}", [{"answer": "x"} | row for row in rows]
            if kind == "parquet":
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
            elif kind == "csv":
                with path.open("w") as file:
                    csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
            else:
                path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            return {"uri": str(path), "configMap": None, **source}

        validation = held_out and [{"name": "held-out", "uri": written("held-out", held_out)["uri"]}]
        data = {"train": written("rows", rows), "validation": validation}
        spec = parse_job(job(model or vision_model_of("qwen3_5"), data=data)).spec
        return Datasets(spec.data, 0, encoders_of(spec), Renderer(spec.model), tmp_path / "run/data-cache")

    return loaded


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("jsonl", {"prompt": "What?", "image": "a.png"}),
        ("jsonl", {"prompt": "<image>What?", "Images": ["./a.png"]}),
        ("jsonl", {"prompt": "What?", "image": DATA_URL}),
        ("jsonl", {"prompt": user({"type": "image"}, ASKED), "images": ["a.png"]}),
        ("jsonl", {"messages": user({"type": "image", "image": "a.png"}, ASKED)}),
        ("jsonl", {"messages": user({"type": "image_url", "image_url": {"url": DATA_URL}}, ASKED)}),
        ("jsonl", {"conversations": [{"from": "human", "value": "<image>What?"}], "images": ["a.png"]}),
        ("jsonl", {"messages": user({"type": "image", "image": "a.png"}, ASKED), "image": "a.png"}),
        ("jsonl", {"messages": user({"type": "image_url", "value": "a.png"}, ASKED)}),
        ("csv", {"prompt": "What?", "images": "['a.png']"}),
        ("csv", {"prompt": json.dumps(user({"type": "image", "url": "a.png"}, ASKED))}),
        ("parquet", {"prompt": "What?", "image": {"bytes": PNG, "path": "gone.png"}}),
        ("parquet", {"prompt": "What?", "image": {"bytes": None, "path": "a.png"}}),
        ("parquet", {"prompt": user({"type": "image", "text": None}, ASKED), "images": [{"bytes": PNG, "path": None}]}),
    ],
)
def test_each_layout_gives_the_same_prompt(load, kind, row):
    (dataset,) = load(row, kind=kind).training
    prompt = dataset.prompt(0)
    assert (readable(prompt.row.prompt_text), [each.read() for each in prompt.images]) == (SHOWN, [PNG])
    assert len(dataset.table["row"][0].as_py()) < 500, "a row keeps no pixels"


def test_images_come_from_the_web_and_from_a_bucket(load, web_folder, bucket):
    folder, address = web_folder
    (folder / "a").write_bytes(PNG)
    bucket.client.pipe(f"{bucket.uri}/a.png", PNG)
    rows = [{"prompt": "What?", "photo": each} for each in (f"{address}/a", f"{bucket.uri}/a.png")]
    (dataset,) = load(*rows, columns={"images": "photo"}).training
    assert [readable(dataset.prompt(row).row.prompt_text) for row in (0, 1)] == [SHOWN] * 2
    with pytest.raises(InputError, match="line 1: the image http.*/gone.png: no such file"):
        load({"prompt": "What?", "image": f"{address}/gone.png"})


def test_rows_are_equal_only_if_their_pixels_are(load, tmp_path):
    (tmp_path / "same.webp").write_bytes(file_of(picture(1), "WEBP", lossless=True))
    (tmp_path / "other.png").write_bytes(file_of(picture(2)))
    rows = [{"prompt": "What?", "image": name} for name in ("same.webp", "other.png")]
    (warning,) = load({"prompt": "What?", "image": "a.png"}, held_out=rows).summary().warnings
    assert "1 of 2 rows also occur in the training set" in warning


def test_an_image_that_is_mended_before_the_first_checkpoint_is_read_again(load, tmp_path):
    load(row := {"prompt": "What?", "image": "a.png"})
    (tmp_path / "a.png").write_bytes(file_of(picture(2)))
    assert load(row).training[0].prompt(0).images == (image(2),)


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 16000, 16000, 8, 2, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("row", "file", "cause"),
    [
        ({"image": "gone.png"}, b"", "gone.png: no such file"),
        ({"image": "b.png"}, PNG[:80], "b.png is damaged"),
        ({"image": "b.png"}, b"<html>", "b.png is no PNG, JPEG"),
        ({"image": "b.png"}, huge_png(), "b.png has more than 67,108,864 pixels"),
        ({"image": "b.png"}, PNG + bytes(image_files.MAX_BYTES), "b.png has more than 20 MiB"),
        ({"image": "data:image/png,abc"}, b"", "is no data URL"),
        ({"prompt": "<image><image>", "image": "a.png"}, b"", "2 places for an image, and the row has 1"),
        ({"prompt": "<image>", "images": []}, b"", "1 places for an image, and the row has 0"),
        ({"prompt": user({"type": "image"})}, b"", "1 places for an image, and the row has 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_row(load, tmp_path, row, file, cause):
    (tmp_path / "b.png").write_bytes(file)
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        load({"prompt": "What?"}, {"prompt": "What?"} | row)


@pytest.mark.parametrize("column", [{}, {"image": "a.png"}])
@pytest.mark.parametrize(("job", "name"), [(sft_job, "completion"), (dpo_job, "chosen")])
def test_no_reply_may_have_an_image(load, job, name, column):
    reply = [{"role": "assistant", "content": [{"type": "image", "image": "a.png"}, ASKED]}]
    with pytest.raises(InputError, match="line 1: an assistant's message has an image"):
        load({"prompt": "What?", name: reply, "rejected": "No."} | column, job=job)


@pytest.mark.parametrize("cells", [["a.png", "a.pn"], ["a.pn", "a.png"], [["a.png", "a.pn"]]])
def test_no_row_loses_its_image_to_an_odd_name(load, cells):
    with pytest.raises(InputError, match="has pictures, and also 'a.pn'"):
        load(*({"prompt": "What?", "image": cell} for cell in cells))


def test_the_data_command_shows_the_images(runner, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "rows.csv").write_text("prompt,image\nWhat?,a.png\n")
    assert json.loads(runner.command("data", tmp_path / "rows.csv").out)["prompt"][0]["content"] == SHOWN


def test_a_text_model_refuses_pictures_and_takes_the_name_of_a_containers_image(load, model):
    with pytest.raises(InputError, match="line 1: the row has an image, and model .* has no vision tower"):
        load({"prompt": "say", "image": "a.png"}, model=model)
    (dataset,) = load({"prompt": "say <image>", "image": "python:3.12"}, model=model).training
    assert dataset.prompt(0).row.columns["image"] == "python:3.12"


def test_photos_come_upright_and_transparency_is_white():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    turned = decoded(
        as_image(file_of(picture(1).rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0))
    )
    assert np.abs(np.asarray(turned, int) - picture(1)).mean() < 2
    assert not turned.getexif()
    for mode, colour, seen in [("RGBA", (0, 0, 0, 0), 255), ("LA", (0, 0), 255), ("L", 9, 9), ("I;16", 0x4000, 64)]:
        assert decoded(as_image(file_of(PIL.Image.new(mode, (4, 4), colour)))).getpixel((0, 0)) == (seen,) * 3
    clear = file_of(PIL.Image.new("I;16", (4, 4), 1000), transparency=1000)
    assert decoded(as_image(clear)).getpixel((0, 0)) == (255,) * 3
