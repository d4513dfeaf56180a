"""Runs the example's Harbor task as a job, with a tiny model that has learned one solution by heart."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from rljob_trainer.workers.envs.adapters.shell import shell_tool
from rljob_trainer.workers.envs.adapters.toolbox import Toolbox
from tests.trainer.workers.envs.stage import MODEL, call
from tools.programs import CHAT_TEMPLATES, ROOT
from tools.tiny import bucket_secret, in_bucket, policy_job

TASK = ROOT / "examples/sandboxes/tasks/count-errors"
# The answer is written only if the sandbox has nothing of the job, and if no earlier episode has left an answer.
SOLUTION = "ls /rljob/job /run/secrets/* errors.txt 2>&- | grep . || grep -c '^[0-9:]* ERROR' service.log > errors.txt"


def make_solver(folder):
    """Writes a model that answers the task with one call of its shell, and then says that it is done."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (CHAT_TEMPLATES / "qwen2_5.jinja").read_text()
    messages = [
        {"role": "user", "content": (TASK / "instruction.md").read_text().strip()},
        {"role": "assistant", "content": call("bash", command=SOLUTION)},
        {"role": "tool", "content": ""},
        {"role": "assistant", "content": "Done."},
    ]
    options = {"tools": Toolbox([shell_tool(None, {}, None)]).schemas, "return_dict": False}
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, **options)
    tokens = torch.tensor([tokenizer.apply_chat_template(messages, **options)])
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    replies = tokens[0, len(prompt) :]
    for _ in range(100):
        logits = model(tokens[:, :-1], logits_to_keep=len(replies)).logits[0]
        torch.nn.functional.cross_entropy(logits, replies).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def apply_job(space, bucket, variables, solver, task=TASK, **changes):
    """Applies a job that validates, takes one step and validates again. `variables` let its pod reach `bucket`."""
    bucket.client.put(str(solver), f"{bucket.uri}/model", recursive=True)
    bucket.client.put(str(task), f"{bucket.uri}/tasks/count-errors", recursive=True)
    tasks = {"uri": f"{bucket.uri}/tasks", "configMap": None}
    job = policy_job(
        f"{bucket.uri}/model",
        data={"train": tasks, "validation": [{"name": "same", "uri": tasks["uri"]}]},
        rewards=None,
        environment={"harbor": tasks["uri"], "maxTurns": 2, "maxTokens": 1024},
        grpo={"promptsPerStep": 1, "generationsPerPrompt": 2, "maxNewTokens": 100},
        optimizer={"learningRate": 1e-6},
        maxSteps=1,
        backoffLimit=0,
        **changes,
    )
    space.kubectl("label", "namespace", space.name, "pod-security.kubernetes.io/enforce=baseline", "--overwrite")
    space.apply(bucket_secret(variables), in_bucket(job, f"{bucket.uri}/runs"))
