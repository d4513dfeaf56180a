"""Both `rljob validate` and the API server must refuse these manifests, with a message that has the given words."""

from tools.tiny import after, dpo_job, policy_job, reward_model_job, sft_job, sweep_of


def job(name="tiny", **changes):
    return policy_job("some/model", name, **changes)


def without_validation(document):
    del document["spec"]["data"]["validation"]
    return document


def loss(**fields):
    return job(grpo={"loss": fields})


def colocated(trainer, server, **generation):
    return job(trainer={"gpus": trainer}, generation={"engine": "vllm", "colocate": True, "gpus": server} | generation)


def mixed(*names, train=None, **changes):
    return job(data={"train": train, "mixture": [{"name": name, "uri": "/a.csv"} for name in names]}, **changes)


def stops_on(metric, *rewards):
    return job(stop={"metric": metric, "threshold": 1}, rewards=list(rewards))


OWN = {"python": {"function": "a:b"}}
MATH = {"math": {}}
JUDGE = {"url": "http://judge/v1", "model": "m", "prompt": "Grade {completion}"}
ACCURACY = {"metric": "accuracy", "threshold": 0.5}
GYM = {"gym": "a:B"}
TEACHER = {"teacher": {"name": "a/b"}}
SEEDS = {"seed": [1, 2]}
ASYNC = {"grpo": {"maxStaleness": 1}}
SCALED = {"engine": "vllm", "autoscale": {"maxReplicas": 4}}
TEST = {"test": [{"name": "final", "uri": "/a.csv"}]}
REFUSED = {
    "confidence alone": (job(stop={"confidence": 0.9}), "confidence needs"),
    "confidence in percent": (job(stop=ACCURACY | {"confidence": 95}), "stop.confidence"),
    "proof of perfection": (job(stop=ACCURACY | {"threshold": 1, "confidence": 0.9}), "no number of rows"),
    "proof of none": (job(stop={"metric": "truncation_rate", "threshold": 0, "confidence": 0.9}), "no number of rows"),
    "minDelta alone": (job(stop=ACCURACY | {"minDelta": 0.1}), "needs patience"),
    "patience without validation": (without_validation(job(stop={"patience": 2})), "needs a validation set"),
    "patience for an unknown metric": (job(stop={"metric": "loss", "patience": 2}), "reports only accuracy"),
    "a test set with no term": (job(data=TEST, rewards=[MATH | {"datasets": ["train", "held-out"]}]), "each set needs"),
    "same test set twice": (job(data={"test": TEST["test"] * 2}), "its own name"),
    "stopping on the test": (job(data=TEST, stop=ACCURACY | {"dataset": "final"}), "data.validation: held-out"),
    "no budget": (job(budget={"gpuHours": 0}), "budget.gpuHours"),
    "scaling a synchronous job": (job(generation=SCALED), "asynchronous job"),
    "scaling colocated vLLM": (job(generation=SCALED | {"colocate": True}, **ASYNC), "pods of its own"),
    "min over max": (
        job(generation=SCALED | {"autoscale": {"minReplicas": 3, "maxReplicas": 2}}, **ASYNC),
        "above",
    ),
    "a sweep of nothing": (sweep_of(job(), {}), "parameters"),
    "a parameter without values": (sweep_of(job(), {"seed": []}), "seed"),
    "a sweep of a wrong job": (sweep_of(job(rewards=[]), SEEDS), "at least one"),
    "a sweep without validation": (sweep_of(without_validation(job()), SEEDS), "trials are compared"),
    "a sweep that only validates": (sweep_of(job(maxSteps=0), SEEDS), "trials must train"),
    "trials that expire": (sweep_of(job(ttlSecondsAfterFinished=0), SEEDS), "keeps its trials"),
    "a budget for each trial": (sweep_of(job(budget={"gpuHours": 1}), SEEDS), "for the whole sweep"),
    "halving too late": (sweep_of(job(), SEEDS, halving={"firstStep": 4}), "must be below"),
    "keeping all": (sweep_of(job(), SEEDS, halving={"keep": 1}), "halving.keep"),
    "a sweep's long name": (sweep_of(job("a" * 31), SEEDS), "at most 30"),
    "two algorithms": (job(sft={}), "exactly one of grpo, rewardModel, sft, dpo"),
    "rewards for DPO": (dpo_job("a/b", rewards=[MATH]), "dpo takes none"),
    "accuracy of plain SFT": (sft_job("a/b", stop=ACCURACY), "loss, token_accuracy, unless it has rewards"),
    "percent of tokens": (sft_job("a/b", stop={"metric": "token_accuracy", "threshold": 90}), "from 0 to 1"),
    "the KL of no teacher": (job(stop={"metric": "teacher_kl", "threshold": 1}), "With a teacher"),
    "two models": (job(model={"fromJob": "other"}), "exactly one of name, fromJob"),
    "no model": (job(model={"name": None}), "exactly one of name, fromJob"),
    "a job that starts from itself": (job(model=after("tiny")), "names this job itself"),
    "an export to a web server": (job(export={"uri": "https://example.com/a"}), "must be a folder"),
    "an export of nothing": (job(export={"uri": "out"}, maxSteps=0), "none to export"),
    "two kinds of environment": (job(environment=GYM | {"agent": "a:b"}), "exactly one of tools, factory, gym"),
    "tools without a reward": (job(environment={"tools": ["a:b"]}, rewards=None), "unless it has only tools"),
    "an environment without a policy": (reward_model_job("a/b", environment={"tools": ["a:b"]}), "environment needs"),
    "a reward named environment": (job(environment=GYM, rewards=[MATH | {"name": "environment"}]), "may be named"),
    "a template without pods": (job(environment=GYM | {"template": {"spec": {}}}), "needs replicas"),
    "an http address for OpenEnv": (job(environment={"openEnv": "http://a"}), "environment.openEnv"),
    "the term of no environment": (stops_on("reward_environment", MATH), "exactly one reward"),
    "accuracy of tools alone": (job(environment={"tools": ["a:b"]}, stop=ACCURACY, rewards=[OWN]), "correct: true"),
    "metric alone": (job(stop={"metric": "accuracy"}), "both or neither"),
    "threshold alone": (job(stop={"threshold": 0}), "both or neither"),
    "unknown metric": (job(stop={"metric": "acuracy", "threshold": 1}), "accuracy, reward, pass_at_k"),
    "policy loss": (job(stop={"metric": "loss", "threshold": 1}), "reports only accuracy"),
    "accuracy without a check": (job(stop=ACCURACY, rewards=[{"model": {"name": "a/b"}}]), "only reward, mean_tokens"),
    "reward of a reward model": (reward_model_job("a/b", stop={"metric": "reward", "threshold": 1}), "accuracy, loss"),
    "unknown set": (job(stop=ACCURACY | {"dataset": "test"}), "data.validation: held-out"),
    "no validation": (without_validation(job(stop=ACCURACY)), "needs a validation set"),
    "too few validations": (job(stop=ACCURACY | {"consecutive": 4}), "stop.consecutive"),
    "percent": (job(stop={"metric": "accuracy", "threshold": 75}), "from 0 to 1"),
    "negative loss": (reward_model_job("a/b", stop={"metric": "loss", "threshold": -1}), "never negative"),
    "groups of one": (job(grpo={"generationsPerPrompt": 1}), "grpo.generationsPerPrompt"),
    "long name": (job("a" * 60), "at most 40"),
    "name with a digit first": (job("1st-run"), "start with a letter"),
    "name with a dot": (job("qwen2.5"), "metadata.name"),
    "both kinds": (job(rewardModel={}), "exactly one of grpo, rewardModel"),
    "no reward": (job(rewards=[]), "at least one"),
    "two kinds of reward in one": (job(rewards=[{"math": {}, "exactMatch": {}}]), "exactly one of math"),
    "two sources": (job(data={"train": {"uri": "/a.csv"}}), "exactly one of uri, configMap"),
    "same set twice": (job(data={"validation": [{"name": "held-out", "uri": "/a.csv"}] * 2}), "its own name"),
    "unknown field": (job(grpo={"promptPerStep": 4}), "promptPerStep"),
    "snake case": (job(max_steps=4), "max_steps"),
    "text for a number": (job(maxSteps="many"), "maxSteps"),
    "cispo with a dual clip": (loss(objective="cispo", dualClip=3), "only the objective ppo"),
    "dppo with a sequence's ratio": (loss(objective="dppo", ratioLevel="sequence"), "only the objective ppo"),
    "dppo with a ratio's clip": (loss(objective="dppo", clipHigh=3), "limits the rise of a probability"),
    "sapo with a clip": (loss(objective="sapo", clipHigh=0.28), "sapo does not clip"),
    "terms normalized and not": (job(grpo={"advantage": {"perReward": True, "normalize": False}}), "cannot go with"),
    "perReward with a teacher": (job(grpo={"advantage": {"perReward": True}, "teacher": {"name": "a/b"}}), "a teacher"),
    "an early end for SFT": (sft_job("some/model", validation={"endEarly": True}), "endEarly needs grpo"),
    "a bound that nothing uses": (loss(importanceMax=3), "importanceMax needs"),
    "crossed bounds": (loss(importanceSampling="mask", importanceMin=3), "below importanceMax"),
    "nccl on the CPU": (job(generation={"weightTransfer": "nccl"}), "GPUs on both sides"),
    "colocated without vLLM": (job(generation={"colocate": True}), "needs the vllm engine"),
    "colocated over nccl": (colocated(trainer=1, server=1, weightTransfer="nccl"), "takes no weightTransfer"),
    "servers that do not divide a pod": (colocated(trainer=6, server=4), "must be a multiple"),
    "unknown way to compile": (job(trainer={"compile": "yes"}), "always"),
    "bucket and size": (job(storage={"uri": "s3://runs", "size": "1Gi"}), "none of the settings of a claim"),
    "bucket without a scheme": (job(storage={"uri": "runs/team"}), "uri must be s3://BUCKET/FOLDER"),
    "bucket with a variable": (job(storage={"uri": "gs://runs/$(HOME)"}), "uri must be s3://BUCKET/FOLDER"),
    "bucket with a way up": (job(storage={"uri": "s3://runs/a/../b"}), "uri must be s3://BUCKET/FOLDER"),
    "bucket and weights on a volume": (
        job(storage={"uri": "s3://runs"}, generation={"weightTransfer": "volume"}),
        "needs a volume",
    ),
    "bucket and a relative export": (job(storage={"uri": "s3://runs"}, export={"uri": "out"}), "relative folder"),
    "claim and size": (job(storage={"claimName": "mine", "size": "1Gi"}), "neither size"),
    "claim and access mode": (job(storage={"claimName": "mine", "accessMode": "ReadWriteMany"}), "neither accessMode"),
    "deleting the user's claim": (job(storage={"claimName": "mine", "deleteWithJob": True}), "nor deleteWithJob"),
    "required without a threshold": (job(stop={"required": True}), "required needs a metric"),
    "two runs to resume": (job(resumeFrom={"job": "a", "path": "b"}), "exactly one of job, path"),
    "resuming itself": (job(resumeFrom={"job": "tiny"}), "names this job itself"),
    "accuracy with no correct term": (stops_on("accuracy", OWN), "give one correct: true"),
    "accuracy with its check opted out": (stops_on("accuracy", MATH | {"correct": False}), "give one correct: true"),
    "accuracy from another set's term": (stops_on("accuracy", OWN, MATH | {"datasets": ["train"]}), "correct: true"),
    "unknown term": (stops_on("reward_format", MATH), "exactly one reward"),
    "two terms of that name": (stops_on("reward_math", MATH, MATH), "exactly one reward"),
    "another set's term": (stops_on("reward_math", OWN, MATH | {"datasets": ["train"]}), "applies to that set"),
    "a term for an unknown set": (job(rewards=[MATH, OWN | {"datasets": ["tarin"]}]), "datasets must be names"),
    "a validation set with no term": (job(rewards=[MATH | {"datasets": ["train"]}]), "each set needs a reward"),
    "a mixed set with no term": (mixed("a", "b", rewards=[MATH | {"datasets": ["a", "held-out"]}]), "each set needs"),
    "same set twice in a mixture": (mixed("a", "a"), "its own name"),
    "train and mixture": (mixed("a", train={}), "not both"),
    "nothing to train on": (job(data={"train": None}), "needs train or mixture"),
    "nothing to validate": (without_validation(job(maxSteps=0)), "only validates"),
    "a judge that sees nothing": (job(rewards=[{"judge": JUDGE | {"prompt": "Grade it"}}]), "must have {completion}"),
    "a judge with no scheme": (job(rewards=[{"judge": JUDGE | {"url": "judge:8000"}}]), "judge.url"),
    "equal samples": (job(validation={"samplesPerPrompt": 4, "temperature": 0}), "all samples are the same"),
}
ACCEPTED = {
    "patience alone": job(stop={"patience": 3, "minDelta": 0.01}),
    "patience for a metric": job(stop={"metric": "reward", "patience": 3}),
    "confidence": job(stop=ACCURACY | {"confidence": 0.95}, budget={"gpuHours": 2}),
    "a term for the test": job(data=TEST, rewards=[MATH, OWN | {"datasets": ["final"]}]),
    "scaling": job(generation=SCALED, **ASYNC),
    "a sweep": sweep_of(job("a" * 30), {"model.lora": [None, {"rank": 8}], "seed": [1]}, halving={}),
    "a teacher alone": job(grpo=TEACHER, rewards=None, stop={"metric": "teacher_kl", "threshold": 0.1}),
    "SFT to an accuracy": sft_job("a/b", rewards=[MATH], stop=ACCURACY),
    "SFT with rewards to a loss": sft_job("a/b", rewards=[OWN], stop={"metric": "loss", "threshold": 1}),
    "DPO to a margin": dpo_job("a/b", stop={"metric": "margin", "threshold": 2}, export={"uri": "hf://me/model"}),
    "a later stage": job(model=after("first"), export={"uri": "s3://bucket/model"}),
    "an environment alone": job(environment=GYM, rewards=None, stop=ACCURACY),
    "the environment's term": job(environment=GYM, stop={"metric": "reward_environment", "threshold": 2}),
    "seeds": job(environment=GYM, data={"train": {"configMap": None, "seeds": {"count": 9}}}),
    "threshold of 0": job(stop={"metric": "accuracy", "threshold": 0}),
    "threshold of 1": job(stop={"metric": "accuracy", "threshold": 1, "consecutive": 3}),
    "no stop rule": job(stop={}),
    "longest name": job("a" * 40),
    "reward model": reward_model_job("a/b", stop={"metric": "loss", "threshold": 0.1, "dataset": "held-out"}),
    "colocated": colocated(trainer=8, server=2),
    "colocated on the CPU": colocated(trainer=0, server=0),
    "a marked term": stops_on("accuracy", OWN | {"correct": True}, {"judge": JUDGE | {"parameters": {"a": [1]}}}),
    "a term by its kind": stops_on("reward_exactMatch", {"exactMatch": {}}, {"http": {"url": "https://a/b"}}),
    "a term by its name": stops_on("reward_" + "a" * 40, MATH | {"name": "a" * 40}, MATH),
    "a mixture": mixed("a", "held-out", rewards=[MATH | {"datasets": ["a"]}, OWN | {"datasets": ["held-out"]}]),
    "only validating": job(maxSteps=0, data={"train": None}, stop=ACCURACY, validation={"atStart": False}),
    "masked weights": loss(importanceSampling="mask", importanceMin=0, importanceMax=5),
}
