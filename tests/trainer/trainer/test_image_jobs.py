"""Runs whole jobs on images, with each algorithm and with both engines."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import Idefics3ImageProcessorPil

from tests.browser import browser_at
from tests.helpers import engine_errors, read_lines
from tests.trainer.inference.test_vllm_models import WIDE_STATES
from tests.trainer.vision import file_of, make_model, picture
from tools.tiny import dpo_job, patched, policy_job, reward_model_job, sft_job

HALF_EARNED = [{"regex": {"pattern": "^[a-zA-M]"}}]
GAME = """
import numpy

class Game:
    def reset(self, seed):
        self.draw = numpy.random.default_rng(seed)
        return ["Look:", self.frame()]

    def frame(self):
        return self.draw.integers(0, 256, (24, 40, 3), "uint8")

    def step(self, reply):
        return self.frame(), float(reply[:1].islower()), False
"""


@pytest.fixture
def on_images(tmp_path):
    """Returns a function that makes a job whose rows differ only in their pictures. The last row has no picture."""
    for seed in range(3):
        (tmp_path / f"{seed}.png").write_bytes(file_of(picture(seed, 40 + 16 * seed)))
    rows = [{"image": f"{seed}.png" if seed < 3 else None, "chosen": "ab"[seed % 2]} for seed in range(4)]
    lines = (row | {"prompt": "What?", "answer": row["chosen"], "rejected": "c"} for row in rows)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    source = {"uri": str(tmp_path / "rows.jsonl")}

    def job(make, model, /, **changes):
        data = {"train": source | {"configMap": None}, "validation": [source | {"name": "same"}]}
        settings = {"data": data, "maxSteps": 2}
        if make is policy_job:
            sampling = {"promptsPerStep": 4, "generationsPerPrompt": 4, "maxNewTokens": 4}
            settings |= {"grpo": sampling, "rewards": HALF_EARNED}
        return patched(make(model, **settings), {"spec": changes})

    return job


def succeeded(run):
    assert run.status == 0, run.err
    return run


def test_grpo_resumes_with_waiting_groups_and_its_report_shows_the_images(runner, on_images, vision_model_of):
    model = vision_model_of("qwen3_5")
    grpo = {"maxStaleness": 1, "loss": {"klCoefficient": 0.1}}
    job = on_images(policy_job, model, model={"lora": {"rank": 2}}, grpo=grpo)
    first = succeeded(runner(job))
    assert engine_errors(first.lines)[1] < 1.0001
    shutil.rmtree(first.folder / "data-cache/images")  # A bucket does not keep this folder.
    assert len(succeeded(runner(patched(job, {"spec": {"maxSteps": 4}}))).lines) == 5
    answers = read_lines(first.folder / "validations/step-0.jsonl")
    assert [len(each.get("images", ())) for each in answers] == [1, 1, 1, 0]
    succeeded(runner.command("report", first.folder, "-o", runner.folder / "report.html"))
    with browser_at((runner.folder / "report.html").as_uri()) as page:
        assert page.locator(".row img:visible").first.evaluate("image => image.decode().then(() => image.naturalWidth)")


@pytest.mark.parametrize(
    ("make", "family"), [(sft_job, "idefics3"), (dpo_job, "qwen3_5"), (reward_model_job, "gemma3")]
)
def test_each_offline_algorithm_learns_from_the_pixels(runner, on_images, vision_model_of, make, family, tmp_path):
    rows = [{"image": f"{seed}.png", "chosen": "ab"[seed], "rejected": "ba"[seed]} for seed in range(2)]
    lines = (row | {"prompt": "What?", "answer": row["chosen"]} for row in rows)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    job = on_images(make, vision_model_of(family), maxSteps=40, validation={"everySteps": 40})
    assert (
        succeeded(runner(job)).lines[-1]["validation"]["same"]["token_accuracy" if make is sft_job else "accuracy"] == 1
    )
    if make is reward_model_job:
        rewards = [{"model": {"name": str(runner.folder / "out/checkpoints/step-40/model")}}]
        scored = runner(on_images(policy_job, vision_model_of(family), rewards=rewards, maxSteps=0), output="scored")
        first, second = read_lines(succeeded(scored).folder / "validations/step-0.jsonl")
        assert first["reward"] != second["reward"]


@pytest.mark.slow
def test_two_ranks_train_the_tower_as_one_does_and_save_the_size_of_images(runner, on_images, vision_model_of):
    model = vision_model_of("idefics3")
    job = on_images(
        sft_job, model, model={"trainVision": True}, data={"maxImagePixels": 4096}, sft={"samplesPerStep": 4}
    )
    alone = succeeded(runner(job, output="one"))
    two = succeeded(runner(patched(job, {"spec": {"trainer": {"replicas": 2, "microBatchTokens": 32}}}), output="two"))
    for ours, theirs in zip(alone.lines[1:], two.lines[1:], strict=True):
        assert ours["train"]["grad_norm"] == pytest.approx(theirs["train"]["grad_norm"], rel=1e-3)
    saved = two.folder / "checkpoints/step-2/model"
    name = "model.vision_model.embeddings.patch_embedding.weight"
    weights = {key: value for path in saved.glob("*.safetensors") for key, value in load_file(path).items()}
    assert not torch.equal(weights[name], load_file(model / "model.safetensors")[name])
    assert Idefics3ImageProcessorPil.from_pretrained(saved).size.longest_edge == 64


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_ranks_that_share_a_sequence_train_as_one_does(runner, on_images, vision_model_of, family):
    job = on_images(sft_job, vision_model_of(family), model={"trainVision": True}, sft={"samplesPerStep": 4})
    alone = succeeded(runner(job, output="one"))
    two = succeeded(runner(patched(job, {"spec": {"trainer": {"replicas": 2, "contextParallel": 2}}}), output="two"))
    for ours, theirs in zip(alone.lines[1:], two.lines[1:], strict=True):
        assert ours["train"]["grad_norm"] == pytest.approx(theirs["train"]["grad_norm"], rel=1e-3)


def test_a_teacher_sees_the_same_images_as_its_student(runner, on_images, vision_model_of):
    model = vision_model_of("qwen3_5")
    run = succeeded(runner(on_images(policy_job, model, grpo={"teacher": {"name": str(model)}}, rewards=None)))
    assert run.lines[1]["train"]["teacher_kl"] == pytest.approx(0, abs=1e-5)


def game_job(on_images, model, **changes):
    code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "game"}, "data": {"game.py": GAME}}
    data = {"train": {"uri": None, "seeds": {"count": 8}}, "validation": None}
    environment = {"gym": "game:Game", "configMap": "game", "maxTurns": 3, "maxTokens": 400}
    return code, on_images(policy_job, model, data=data, rewards=None, environment=environment, **changes)


def test_a_gym_shows_an_image_in_every_turn(runner, on_images, vision_model_of):
    run = succeeded(runner(*game_job(on_images, vision_model_of("gemma3"), logging={"samples": 1})))
    assert (run.lines[1]["rollout"]["turns_mean"], run.lines[1]["rollout"]["fork_rate"]) == (3, 0)
    assert max(engine_errors(run.lines).values()) < 1.0001
    assert [each["content"].count("<image ") for each in read_lines(run.folder / "samples.jsonl")[0]["messages"]][
        :3
    ] == [1, 0, 1]


@pytest.mark.parametrize(("column", "is_shown"), [("prompt", True), ("rejected", False)])
def test_an_agent_gets_its_rows_image_in_the_prompt(runner, on_images, vision_model_of, column, is_shown):
    source = f"""
import openai
def agent(base_url, api_key, {column}):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    client.chat.completions.create(model="m", messages=[dict(role="user", content={column})])
"""
    code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "game"}, "data": {"game.py": source}}
    job = on_images(policy_job, vision_model_of("gemma3"), environment={"agent": "game:agent", "configMap": "game"})
    run = runner.command("check", runner.write(code, job))
    assert ("<image " in run.out, "shows none to the model" in run.out + run.err) == (is_shown, not is_shown)


def test_check_counts_the_images_and_the_towers_memory(runner, on_images, vision_model_of):
    out = succeeded(runner.command("check", runner.write(on_images(policy_job, vision_model_of("gemma3"))))).out
    assert "counting the tokens of 3 images" in out
    assert ("Of that, for images" in out, "user\n<image " in out) == (True, True)


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_vllm_sees_what_the_trainer_sees(runner, on_images, tmp_path, family):
    # vLLM's CPU build computes the gated delta rule only in bfloat16, and only for wide heads.
    is_qwen = family == "qwen3_5"
    model = make_model(tmp_path / "model", family, **WIDE_STATES if is_qwen else {})
    trained = {"trainVision": True, "dtype": "bfloat16" if is_qwen else "float32"}
    settings = {"model": trained, "data": {"maxImagePixels": 4096}, "generation": {"engine": "vllm"}}
    if is_qwen:  # With more tokens, a few large rounding errors of bfloat16 weigh less in a step's mean.
        settings["grpo"] = {"generationsPerPrompt": 32}
    else:
        settings["grpo"] = {"teacher": {"name": str(model), "gpus": 0}}
    run = succeeded(runner(on_images(policy_job, model, maxSteps=3, **settings)))
    assert max(engine_errors(run.lines).values()) < (1.01 if is_qwen else 1.0001)
    if not is_qwen:  # This teacher differs from its student only by the image token, which is one of about 110.
        assert run.lines[1]["train"]["teacher_kl"] == pytest.approx(1 / 110, abs=0.003)
