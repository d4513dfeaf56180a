"""export.uri, to a folder, a real S3 server, and a stand-in for the Hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs
import torch
from huggingface_hub import ModelCard, constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from rljob_api.errors import InputError, JobError
from rljob_cli import run as command
from rljob_trainer.delivery import destinations
from rljob_trainer.delivery.destinations import deliver
from tools.tiny import after, dpo_job, sft_job

MARKUP = "```\n# Mine\n<script>x</script>\r<b>"


def test_the_best_model_of_a_chain_is_exported_with_its_recipe_and_scores(runner, model):
    first = sft_job(model, data={"systemPrompt": MARKUP}, model={"lora": {"rank": 4}})
    worst = {"metric": "margin", "threshold": -1, "direction": "AtMost"}
    second = dpo_job(model, model=after("tiny-sft"), export={"uri": "delivered"}, stop=worst)
    run = runner(first, second)
    assert run.status == 0, run.err
    result = json.loads(run.out.splitlines()[1])
    assert (result["best"]["step"], result["step"]) == (2, 4)

    folder = runner.folder / "delivered"
    best = run.folder / "tiny-dpo/checkpoints/step-2/model"
    exported, saved = (AutoModelForCausalLM.from_pretrained(each).state_dict().values() for each in (folder, best))
    assert all(map(torch.equal, exported, saved))
    assert AutoTokenizer.from_pretrained(folder).chat_template
    card = ModelCard.load(folder / "README.md")
    assert card.data.tags == ["rljob", "sft", "dpo"]
    assert f"| held-out | margin | {result['best']['value']:.6g} |" in card.text
    assert "--dtype float32" in card.text
    lines = card.text.splitlines()
    assert [line for line in lines if line.startswith("#")] == ["# tiny-dpo", "## 1. tiny-sft", "## 2. tiny-dpo"]
    assert [line.startswith("    ") for line in lines if "<script>" in line] == [True]


def test_an_export_that_fails_is_tried_again_and_the_same_command_finishes_it(runner, model, monkeypatch):
    def refuse(*_):
        tries.append(1)
        raise OSError("the disk is away")

    tries = []
    job = sft_job(model, export={"uri": "delivered"}, backoffLimit=2)
    monkeypatch.setattr(command, "EXPORT_PAUSES", [0] * 9)
    with monkeypatch.context() as patch:
        patch.setattr(destinations.Folder, "put", refuse)
        failed = runner(job)
    assert (failed.status, len(tries), "the disk is away" in failed.err) == (1, 3, True)
    assert runner(job).lines == failed.lines
    assert (runner.folder / "delivered/model.safetensors").exists()


@pytest.fixture
def files(tmp_path):
    def make(version, *more):
        texts = dict.fromkeys(("config.json", "a.safetensors", "tokenizer.json", *more), version)
        (tmp_path / version).mkdir()
        for name, text in (texts | {"rljob.json": '{"job": "mine"}'}).items():
            (tmp_path / version / name).write_text(text)
        return {path.name: path for path in (tmp_path / version).iterdir()}

    return make


def test_a_folder_holds_the_old_model_or_the_new_one_and_never_a_part(tmp_path, files):
    target = tmp_path / "deep/out"
    deliver(str(target), "mine", files("old", "b.safetensors"))
    new = files("new")
    with pytest.raises(JobError, match="FileNotFoundError"):
        deliver(str(target), "mine", new | {"z": tmp_path / "missing"})
    assert {path.read_text() for path in target.glob("*.safetensors")} == {"old"}
    deliver(str(target), "mine", new)
    assert {path.name for path in target.iterdir()} == new.keys()
    assert [path.name for path in target.parent.iterdir()] == ["out"]


def test_what_is_not_the_jobs_own_export_is_never_replaced(tmp_path, files):
    own = files("own")
    deliver(str(tmp_path / "out"), "mine", own)
    with pytest.raises(InputError, match="the export of the job mine"):
        deliver(str(tmp_path / "out"), "other", own)
    for place in (tmp_path, own["config.json"]):
        with pytest.raises(InputError, match="no export of this job"):
            deliver(str(place), "mine", own)


@pytest.mark.slow
def test_s3_has_no_config_until_all_else_is_there(s3, files, monkeypatch):
    store, variables = s3
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def present():
        store.invalidate_cache()
        return {path.rpartition("/")[2] for path in store.find("bucket/export")}

    async def cut_short(self, source, target, **options):
        if target.endswith("tokenizer.json"):
            raise ConnectionError("cut short")
        return await put(self, source, target, **options)

    store.pipe_file("bucket/export-beside/keep", b"kept")
    deliver("s3://bucket/export/", "mine", files("old", "b.safetensors"))
    new = files("new")
    put = s3fs.S3FileSystem._put_file
    with monkeypatch.context() as patch, pytest.raises(JobError, match="cut short"):
        patch.setattr(s3fs.S3FileSystem, "_put_file", cut_short)
        deliver("s3://bucket/export", "mine", new)
    assert "config.json" not in present()
    deliver("s3://bucket/export", "mine", new)
    assert (present(), store.cat_file("bucket/export/tokenizer.json")) == (new.keys(), b"new")
    with pytest.raises(InputError, match="no export of this job"):
        deliver("s3://bucket/export-beside", "mine", new)
    assert "no-such-bucket" in destinations.obstacles("s3://no-such-bucket/a", "mine")[0]


def test_the_hub_gets_one_commit_in_a_private_repository(files, monkeypatch):
    received = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            route = self.path.partition("?")[0].removeprefix("/api/")
            received.setdefault(route, []).append(body)
            answer = {"url": f"{address}/me/model", "id": "me/model", "commitOid": "a" * 40}
            answer |= {"commitUrl": f"{address}/me/model/commit/a", "siblings": [{"rfilename": "old.safetensors"}]}
            if "preupload" in route:
                answer["files"] = [
                    each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]
                ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    own = files("own")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "made-up-token")
        deliver("hf://me/model", "mine", own)
        server.shutdown()
    assert b"private" in received["repos/create"][0]
    (commit,) = received["models/me/model/commit/main"]
    lines = list(map(json.loads, commit.splitlines()))
    added = {
        line["value"]["path"]: base64.b64decode(line["value"]["content"]) for line in lines if line["key"] == "file"
    }
    assert added == {name: path.read_bytes() for name, path in own.items()}
    assert [line["value"]["path"] for line in lines if line["key"] == "deletedFile"] == ["old.safetensors"]
