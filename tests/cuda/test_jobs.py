import json

import pytest

from tests.trainer.vision import file_of, picture
from tools import tiny
from tools.null_gpu.counters import Counts

LORA = {"lora": {"rank": 8}}
# Every value read back is 0, so all rewards are equal, and only a KL term or a teacher gives GRPO something to train.
GRPO = {"maxNewTokens": 4, "updatesPerStep": 2, "loss": {"klCoefficient": 0.01}}


@pytest.mark.null_gpu("l4")
def test_a_job_of_each_algorithm_trains_saves_and_resumes(runner, model, model_of):
    """The jobs all run in one test, so that they share one process and its compiled kernels."""
    jobs = {
        "grpo": (tiny.policy_job, model, {"grpo": GRPO}),
        "asynchronous-lora": (tiny.policy_job, model, {"grpo": GRPO | {"maxStaleness": 1}, "model": LORA}),
        "distillation": (tiny.policy_job, model, {"grpo": {"maxNewTokens": 4, "teacher": {"name": str(model)}}}),
        "sft": (tiny.sft_job, model, {}),
        "dpo-on-plain-rows": (tiny.dpo_job, model_of("gemma2"), {"model": LORA}),
        "reward-model": (tiny.reward_model_job, model, {}),
    }
    on_a_gpu = {"model": {"dtype": "auto"}, "trainer": {"gpus": 1, "compile": "never"}, "checkpoint": {"everySteps": 1}}
    for name, (make_job, folder, changes) in jobs.items():
        for steps in (2, 3):
            before = Counts.now()
            run = runner(make_job(folder, maxSteps=steps, **tiny.patched(on_a_gpu, changes)), output=name)
            assert (run.result["step"], run.saved[-1]) == (steps, steps), name
            assert (Counts.now() - before).flops > 0, name
        assert "Resumed at step 2" in run.err, name
        assert [bool(line["train"]["tokens"]) for line in run.lines[1:]] == [True] * 3, name
        assert {weight.dtype.itemsize for weight in run.weights().values()} == {2}, name


@pytest.mark.long
@pytest.mark.null_gpu("h100")
def test_a_job_trains_on_images(runner, vision_model_of, tmp_path, monkeypatch):
    """Uses Gemma 3, whose images change the attention kernel. The other towers read shapes back from the GPU."""
    monkeypatch.setattr("torch.backends.cudnn.enabled", False)  # The null GPU has no cuDNN.
    (tmp_path / "a.png").write_bytes(file_of(picture(1)))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "What?", "image": "a.png", "answer": "a"}))
    data = {"train": {"configMap": None, "uri": str(tmp_path / "rows.jsonl")}, "validation": None}
    model = {"dtype": "auto", "trainVision": True}
    on_a_gpu = {"gpus": 1, "compile": "never"}
    run = runner(tiny.sft_job(vision_model_of("gemma3"), data=data, model=model, trainer=on_a_gpu, maxSteps=2))
    assert run.status == 0, run.err
    assert run.saved[-1] == 2
