"""Whole runs on the embedded engine."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rljob_trainer.learner.model import loading
from rljob_trainer.trainer.algorithms import grpo
from tests.helpers import assert_engine_agrees, code_map, python_reward, read_lines
from tools.tiny import data_map, policy_job, reward_model_job

PERFECT = {"stop": {"metric": "accuracy", "threshold": 1}, "maxSteps": 150}


def rows(key):
    return [json.loads(line) for line in data_map()["data"][key].splitlines()]


def test_a_job_stops_at_the_first_validation_that_passes_and_saves_that_step(runner, model):
    run = runner(policy_job(model, **PERFECT, checkpoint={"everySteps": 1000, "keepBest": 0}))
    step = run.result["step"]
    accuracies = [line["validation"]["held-out"]["accuracy"] for line in run.lines if line["validation"]]
    assert (run.result["reason"], run.saved, json.loads(run.out)) == ("ThresholdReached", [step], run.result)
    assert [line["step"] for line in run.lines] == list(range(step + 1))
    assert max(accuracies[:-1]) < accuracies[-1] == run.result["validation"]["held-out"]["accuracy"] == 1
    assert all((7 * accuracy) == pytest.approx(round(7 * accuracy)) for accuracy in accuracies)
    assert not (run.folder / "samples.jsonl").exists()
    assert_engine_agrees(run.lines)

    folder = run.folder / run.result["checkpoint"] / "model"
    saved, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row in rows("validation.jsonl"):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True, return_tensors="pt"
        )
        assert tokenizer.decode(saved.generate(**prompt, max_new_tokens=1)[0, -1]) == row["answer"]


@pytest.mark.parametrize(
    "changes",
    [
        {"grpo": {"updatesPerStep": 2, "loss": {"ratioLevel": "sequence", "normalize": "sequence"}}},
        {"grpo": {"updatesPerStep": 2, "loss": {"objective": "cispo"}}},
        {"grpo": {"updatesPerStep": 2, "loss": {"objective": "dppo", "entropyCoefficient": 0.01}}},
        {"grpo": {"updatesPerStep": 2, "loss": {"objective": "sapo"}, "advantage": {"perReward": True}}},
        {"grpo": {"dynamicSampling": {"maxRounds": 2}, "loss": {"klCoefficient": 0.01}}},
        {"model": {"lora": {"rank": 8}}, "grpo": {"loss": {"klCoefficient": 0.01}}},
        {"model": {"dtype": "bfloat16"}},
        pytest.param({"model": {"dtype": "auto"}, "trainer": {"gpus": 1}}, marks=pytest.mark.gpu),
    ],
    ids=["gspo", "cispo", "dppo", "sapo", "dynamic sampling", "lora", "bfloat16", "gpu"],
)
def test_every_variant_learns(runner, model, changes):
    run = runner(policy_job(model, **changes, stop={"metric": "accuracy", "threshold": 0.7}, maxSteps=150))
    settings = changes.get("grpo", {})
    steps = run.lines[1:]
    assert run.result["reason"] == "ThresholdReached"
    assert any(line["train"]["probs_ratio_max"] > 1 for line in steps) == ("updatesPerStep" in settings)
    assert steps[0]["train"]["kl_penalty"] == pytest.approx(0, abs=1e-6)
    assert (steps[-1]["train"]["kl_penalty"] > 0) == ("klCoefficient" in settings.get("loss", {}))


def test_an_asynchronous_job_trains_on_rollouts_that_are_as_old_as_allowed_and_no_older(runner, model):
    """The groups of the first three steps are one batch of the engine. The age of later groups depends on timing."""
    steps = runner(policy_job(model, grpo={"maxStaleness": 2}, validation={"everySteps": 8}, maxSteps=8)).lines[1:]
    ages = [line["rollout"]["staleness_max"] for line in steps]
    errors = [line["train"]["token_mult_prob_error"] for line in steps]
    assert ages[:3] == [0, 1, 2]
    assert max(ages) == 2
    assert errors[0] < 1.001 < errors[1] < errors[2]
    assert steps[2]["train"]["sampling_importance_ratio"] != 1


@pytest.mark.parametrize("make_job", [policy_job, reward_model_job])
def test_every_step_says_how_fast_it_trained_and_in_how_much_memory(runner, model, make_job):
    line = runner(make_job(model, maxSteps=1, trainer={"microBatchTokens": 64})).lines[1]
    performance = line["performance"]
    assert performance["tokens_per_second"] >= line["train"]["tokens"] / line["timing"]["train"]
    assert (performance["micro_batch_tokens"], performance["compilations"]) == (64, 0)
    assert performance["peak_memory_bytes"] > 2**27
    assert "mfu" not in performance


def test_a_model_that_already_passes_is_not_trained(runner, model):
    run = runner(policy_job(model, stop={"metric": "accuracy", "threshold": 0}))
    assert (run.result["reason"], run.result["step"], run.saved, len(run.lines)) == ("ThresholdReached", 0, [0], 1)


def test_the_last_step_is_validated_and_saved_with_fewer_rows_than_a_step(runner, model):
    second = {"name": "other", "configMap": {"name": "tiny", "key": "train.jsonl"}}
    data = {"train": {"limit": 3}, "validation": [second]}
    sampling = {"maxNewTokens": 9, "temperature": 0.7, "topP": 0.9}
    run = runner(
        policy_job(
            model, maxSteps=3, data=data, grpo=sampling, validation={"samplesPerPrompt": 16}, logging={"samples": 2}
        )
    )
    other = run.result["validation"]["other"]
    assert (run.result["reason"], run.result["checkpoint"]) == ("MaxStepsReached", "checkpoints/step-3")
    assert other["accuracy"] < other["pass_at_k"]
    assert "3 of 12 rows also occur in the training set" in run.err
    assert [sample["step"] for sample in read_lines(run.folder / "samples.jsonl")] == [1, 1, 2, 2, 3, 3]
    assert '"completion"' not in (run.folder / "checkpoints/step-3/state.json").read_text()
    assert_engine_agrees(run.lines)


def test_the_best_and_the_last_checkpoints_are_kept(runner, model):
    stop = {"metric": "accuracy", "threshold": 0, "direction": "AtMost", "consecutive": 20}
    run = runner(policy_job(model, maxSteps=40, stop=stop, checkpoint={"everySteps": 5, "keepLast": 2}))
    values = {line["step"]: line["validation"]["held-out"]["accuracy"] for line in run.lines if line["validation"]}
    best = run.result["best"]
    assert best["value"] == values[best["step"]] == min(values.values()) < values[40]
    assert run.saved == [best["step"], 35, 40]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"grpo": {"maxNewTokens": 1024}}, "do not fit in the 1024 tokens"),
        ({"grpo": {"maxNewTokens": 1020}}, "train.jsonl, line 1: the prompt has over 4 tokens"),
        ({"data": {"maxPromptTokens": 2}}, "no usable rows. data.train: 12 prompts were skipped"),
        ({"data": {"train": {"columns": {"answer": "gold"}}}}, 'line 1: there is no column "gold"'),
        ({"data": {"promptTemplate": "{promt}"}}, "{promt}, which is not a column"),
        ({"model": {"name": "/no/such/model"}}, "no such folder"),
        ({"model": {"chatTemplate": "{{ raise_exception('no') }}"}}, "chat template"),
        ({"rewards": [{"regex": {"pattern": "("}}]}, "not a regular expression"),
        ({"rewards": [{"python": {"function": "nowhere:f"}}]}, "No module named 'nowhere'"),
    ],
)
def test_bad_input_is_named_before_a_model_loads(runner, model, monkeypatch, changes, words):
    monkeypatch.setattr(loading, "load_whole", None)
    run = runner(policy_job(model, **changes))
    assert run.status == 2
    assert words in run.err


def test_a_model_without_a_chat_template_is_refused(runner, model, tmp_path):
    for path in model.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert "has no chat template" in runner(policy_job(tmp_path)).err


OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, LlamaPreTrainedModel
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
class OwnForSequenceClassification(LlamaPreTrainedModel):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.score = torch.nn.Linear(config.hidden_size, 1, bias=False)
        self.post_init()
"""


def with_own_code(model, folder):
    shutil.copytree(model, folder)
    (folder / "own.py").write_text(OWN_CODE)
    classes = {
        "AutoConfig": "own.OwnConfig",
        "AutoModelForCausalLM": "own.OwnModel",
        "AutoModelForSequenceClassification": "own.OwnForSequenceClassification",
    }
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
def test_a_reward_models_own_code_runs_only_when_it_is_trusted_itself(runner, model, tmp_path):
    trained = runner(reward_model_job(model, maxSteps=1), output="judge")
    folder = with_own_code(trained.folder / "checkpoints/step-1/model", tmp_path / "own")
    refused = runner(policy_job(model, model={"trustRemoteCode": True}, rewards=[{"model": {"name": str(folder)}}]))
    assert refused.status == 2
    assert "cannot be loaded: model" in refused.err
    assert "Set model.trustRemoteCode" in refused.err
    trusted = [{"model": {"name": str(folder), "trustRemoteCode": True}}]
    run = runner(policy_job(model, rewards=trusted, maxSteps=1))
    assert run.status == 0, run.err
    assert run.lines[1]["train"]["grad_norm"] > 0


def test_a_models_own_code_runs_only_when_trusted_and_is_saved_with_it(runner, model, tmp_path):
    folder = with_own_code(model, tmp_path / "own")
    assert "Set model.trustRemoteCode" in runner(policy_job(folder)).err
    run = runner(policy_job(folder, model={"trustRemoteCode": True}, maxSteps=1))
    assert (run.folder / run.result["checkpoint"] / "model/own.py").read_text() == OWN_CODE


def test_long_prompts_are_skipped_and_counted(runner, model):
    run = runner(policy_job(model, maxSteps=1, data={"maxPromptTokens": 7}))
    assert run.result["warnings"] == [
        "validation set held-out: 4 prompts were skipped, being over data.maxPromptTokens (7)."
    ]


def test_a_job_that_never_earns_a_reward_says_so_and_ends(runner, model):
    run = runner(
        policy_job(model, rewards=[{"regex": {"pattern": "never"}}], maxSteps=500, validation={"everySteps": 500})
    )
    assert run.status == 1
    assert run.saved[-1] == run.lines[-1]["step"] == 50
    assert "for 3 steps every completion in a group earned the same reward (mean 0)" in run.err


@pytest.mark.parametrize(("bad_steps", "status"), [({2, 3}, 0), ({2, 3, 4}, 1)])
def test_an_update_that_is_not_finite_is_skipped_and_several_fail_the_job(
    runner, model, monkeypatch, bad_steps, status
):
    calls, real = iter(range(1, 99)), grpo.policy_loss
    monkeypatch.setattr(
        grpo, "policy_loss", lambda x, **k: real(x * (torch.nan if next(calls) in bad_steps else 1), **k)
    )
    run = runner(policy_job(model))
    assert run.status == status
    assert [line["train"]["skipped_updates"] for line in run.lines[1:4]] == [0, 1, 1]
    assert run.lines[2]["train"]["loss"] is None
    assert "3 updates in a row" in run.err if status else all(each.isfinite().all() for each in run.weights().values())


def test_rewards_are_weighted_and_logged_by_name(runner, model):
    source = "async def half(completions, **kwargs):\n    return [0.5] * len(completions)\n"
    rewards = [{"exactMatch": {}, "weight": 2}, python_reward("half") | {"name": "style", "weight": -1}]
    rollout = runner(policy_job(model, maxSteps=1, rewards=rewards), code_map(source)).lines[1]["rollout"]
    assert rollout["reward_by_name"]["style"] == 0.5
    assert rollout["reward_mean"] == 2 * rollout["reward_by_name"]["exactMatch"] - 0.5
    assert rollout["tokens_by_worker"] == {"embedded": 128}
    assert {name: sum(each["counts"]) for name, each in rollout["histograms"].items()}.items() >= {
        ("reward", 128),
        ("baseline", 128),
    }


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_a_reward_model_scores_alike_alone_batched_and_in_training(runner, model, lora):
    run = runner(reward_model_job(model, model={"lora": lora}, stop={"metric": "loss", "threshold": 0.2}, maxSteps=100))
    folder, reported = run.folder / run.result["checkpoint"] / "model", run.result["validation"]["held-out"]
    saved, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]
        for row in rows("held-out-pairs.jsonl")
    ]

    def scores(batch):
        return saved(**tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")).logits[:, 0]

    alone = torch.cat([scores([chat]) for chat in chats])
    assert (run.result["reason"], reported["accuracy"]) == ("ThresholdReached", 1)
    assert alone.mean().item() == pytest.approx(reported["rewards_chosen_mean"], abs=1e-4)
    torch.testing.assert_close(scores([*chats, chats[0] * 3])[:-1], alone)


def test_pairs_that_are_cut_or_become_equal_are_counted(runner, model):
    run = runner(reward_model_job(model, rewardModel={"maxTokens": 7}, data={"validation": []}, maxSteps=1))
    assert run.result["warnings"] == [
        "data.train: 12 pairs were cut at 7 tokens.",
        "data.train: 12 pairs were skipped, their sides being equal within 7 tokens.",
    ]


def test_one_file_trains_a_reward_model_and_then_a_policy_against_it(runner, model):
    policy = policy_job(model, rewards=[{"model": {"fromJob": "tiny-rm"}}], maxSteps=10)
    run = runner(policy, reward_model_job(model, stop={"metric": "loss", "threshold": 0.2}, maxSteps=100))
    lines = read_lines(run.folder / "tiny" / "metrics.jsonl")
    assert [json.loads(line)["reason"] for line in run.out.splitlines()] == ["ThresholdReached", "MaxStepsReached"]
    assert lines[-1]["validation"]["held-out"]["reward"] > lines[0]["validation"]["held-out"]["reward"] + 0.5


@pytest.fixture
def wandb():
    """Yields the wandb module and then tears it down, since wandb otherwise reads its variables only once a process."""
    import wandb

    yield wandb
    wandb.teardown()


def test_trackers_get_every_step_and_one_that_fails_stops_nothing(runner, model, monkeypatch, wandb):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "no such mode")
    run = runner(policy_job(model, logging={"tensorboard": True, "wandb": {}}))
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("rollout/reward_mean")
    assert [(each.step, each.value) for each in events] == [
        (line["step"], line["rollout"]["reward_mean"]) for line in run.lines[1:]
    ]
    assert run.status == 0
    assert "Weights & Biases is turned off" in run.err


@pytest.mark.slow
def test_weights_and_biases_is_sent_the_metrics(runner, model, monkeypatch, wandb):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(runner.folder)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = runner(policy_job(model, logging={"wandb": {"project": "trial"}}))
    wandb.teardown()
    assert b"rollout/reward_mean" in next(run.folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    identity = (run.folder / "wandb/run-id").read_text()
    assert list(run.folder.glob(f"wandb/offline-run-*-{identity}"))
    shutil.rmtree(run.folder)
    runner(policy_job(model, logging={"wandb": {"project": "trial"}}, maxSteps=1))
    assert (run.folder / "wandb/run-id").read_text() != identity
