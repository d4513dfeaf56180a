"""How a job trains, and when it stops."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Count, FreeForm, Label, Line, Model, Natural, ObjectName, Rule, exactly_one
from rljob_api.inputs import FrozenModel

TEACHER_KL = "teacher_kl"


class Advantage(Model):
    """How a group's rewards become advantages."""

    leave_one_out: bool = False
    """The baseline is the mean of the group's other samples, not of all."""
    normalize: bool = True
    """Divide by the group's standard deviation."""


class Loss(Model):
    """The policy loss."""

    objective: Literal["ppo", "cispo"] = "ppo"
    """ppo clips the update; cispo clips only the weight of each token."""
    ratio_level: Literal["token", "sequence"] = "token"
    """sequence is GSPO: one probability ratio for a whole completion."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped below at 1 - clipLow."""
    clip_high: float = Field(0.2, ge=0)
    """The ratio is clipped above at 1 + clipHigh."""
    dual_clip: float | None = Field(None, gt=1)
    """Bounds the loss of a token with a negative advantage at this multiple of it."""
    importance_sampling: Literal["none", "full", "truncate", "mask"] | None = None
    """Corrects for the engine's distribution. By default truncate when maxStaleness > 0, else none."""
    importance_min: float | None = Field(None, ge=0)
    """Under mask, a token with a smaller weight is left out. By default 0.5."""
    importance_max: float | None = Field(None, gt=0)
    """The largest importance weight under truncate and mask. By default 2."""
    kl_coefficient: float = Field(0, ge=0)
    """Weight of the KL penalty against the starting model. At 0 no reference model is loaded."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of KL divergence."""
    normalize: Literal["token", "sequence"] = "token"
    """Whether every token or every completion weighs the same."""

    rules = (
        Rule(
            "cispo takes neither dualClip nor ratioLevel: sequence",
            "self.objective != 'cispo' || (!has(self.dualClip) && self.ratioLevel == 'token')",
            lambda self: self.objective != "cispo" or (self.dual_clip is None and self.ratio_level == "token"),
        ),
        Rule(
            "importanceMin needs importanceSampling: mask",
            "!has(self.importanceMin) || (has(self.importanceSampling) && self.importanceSampling == 'mask')",
            lambda self: self.importance_min is None or self.importance_sampling == "mask",
        ),
        Rule(
            "importanceMax needs importanceSampling: truncate or mask",
            "!has(self.importanceMax)"
            " || (has(self.importanceSampling) && self.importanceSampling in ['truncate', 'mask'])",
            lambda self: self.importance_max is None or self.importance_sampling in ("truncate", "mask"),
        ),
        Rule(
            "importanceMin must be below importanceMax",
            "!has(self.importanceSampling) || self.importanceSampling != 'mask' ||"
            " (has(self.importanceMin) ? self.importanceMin : 0.5)"
            " < (has(self.importanceMax) ? self.importanceMax : 2.0)",
            lambda self: self.importance_sampling != "mask" or self.importance_bounds[0] < self.importance_bounds[1],
        ),
    )

    @property
    def importance_bounds(self) -> tuple[float, float]:
        return 0.5 if self.importance_min is None else self.importance_min, self.importance_max or 2.0


class DynamicSampling(Model):
    """Replace groups whose rewards are all equal, since they teach nothing."""

    max_rounds: int = Field(8, ge=2, le=1000)
    """A step samples at most this many times promptsPerStep groups, then trains on what it has."""


class Overlong(Model):
    """What happens to completions that come near maxNewTokens or are cut off there."""

    buffer_tokens: Natural = 0
    """The penalty grows linearly over this many tokens before maxNewTokens."""
    penalty: float = Field(1, ge=0)
    """Taken from the reward of a completion of maxNewTokens, when bufferTokens is above 0."""
    filter: bool = False
    """Leave completions that were cut off out of the loss."""


class Teacher(FrozenModel):
    """On-policy distillation from a model with the same vocabulary. With the transformers engine it has no pods."""

    weight: float = Field(1, gt=0)
    """Each token's advantage gains this times the teacher's log-probability less the sampler's."""
    replicas: int = Field(1, ge=1, le=1000)
    """vLLM pods that serve it."""
    gpus: int = Field(1, ge=0, le=72)
    """GPUs of each, used with tensor parallelism. 0 is the CPU."""
    args: list[Line] = Field([], max_length=128)
    """More arguments for vllm serve."""
    template: FreeForm | None = None
    """A partial pod template, merged into those pods. The container is named teacher."""


class Grpo(Model):
    """Train a policy with GRPO."""

    prompts_per_step: Count = 32
    """Data rows in a step."""
    generations_per_prompt: int = Field(8, ge=2, le=1024)
    """Completions of each row. They are compared with each other, so there must be two or more."""
    max_new_tokens: Count = 512
    """The longest completion."""
    stop_strings: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(None, max_length=16)
    """A completion also ends with the token that completes one of these. The string stays in it."""
    temperature: float = Field(1, ge=0.01, le=2)
    """Sampling temperature."""
    top_p: float = Field(1, gt=0, le=1)
    """Sample only from the likeliest tokens that make up this probability."""
    updates_per_step: Count = 1
    """A step's completions are split into this many optimizer updates."""
    max_staleness: int = Field(0, ge=0, le=64)
    """How many steps generation may run ahead of training. 0 is synchronous."""
    dynamic_sampling: DynamicSampling | None = None
    overlong: Overlong = Overlong()
    advantage: Advantage = Advantage()
    loss: Loss = Loss()
    teacher: Teacher | None = None

    rules = (
        Rule(
            "updatesPerStep cannot exceed promptsPerStep times generationsPerPrompt",
            "self.updatesPerStep <= self.promptsPerStep * self.generationsPerPrompt",
            lambda self: self.updates_per_step <= self.prompts_per_step * self.generations_per_prompt,
        ),
        Rule(
            "overlong.bufferTokens cannot exceed maxNewTokens",
            "self.overlong.bufferTokens <= self.maxNewTokens",
            lambda self: self.overlong.buffer_tokens <= self.max_new_tokens,
        ),
    )

    @property
    def effective_loss(self) -> Loss:
        if self.max_staleness and self.loss.importance_sampling is None:
            return self.loss.replace(importance_sampling="truncate")
        return self.loss


class RewardModel(Model):
    """Train a Bradley-Terry reward model on preference pairs."""

    pairs_per_step: Count = 32
    """Pairs in a step."""
    max_tokens: Count = 2048
    """A longer conversation is cut here and counted. A pair that becomes equal is skipped and counted."""


class Sft(Model):
    """Supervised fine-tuning on the assistant's turns. With rewards, a validation also generates answers."""

    samples_per_step: Count = 32
    """Data rows in a step."""
    max_tokens: Count = 4096
    """A longer conversation is cut here and counted. One with nothing left to learn is skipped and counted."""
    max_new_tokens: Count = 512
    """The longest answer of a validation that generates."""


class Dpo(Model):
    """Direct preference optimization, against the model that the job starts from."""

    pairs_per_step: Count = 32
    """Pairs in a step."""
    max_tokens: Count = 2048
    """A longer conversation is cut here and counted. A pair that becomes equal is skipped and counted."""
    beta: float = Field(0.1, gt=0)
    """The higher, the nearer the model stays to its start."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """ipo pulls the margin of a mean token to 1 / (2 beta), and no further."""
    sft_weight: float = Field(0, ge=0)
    """Adds this times the SFT loss of the chosen replies."""


class Optimizer(Model):
    """AdamW and its learning-rate schedule."""

    learning_rate: float = Field(1e-6, ge=0)
    """The peak learning rate."""
    weight_decay: float = Field(0, ge=0)
    """Decoupled weight decay, for matrices only."""
    warmup_steps: Natural = 0
    """The rate rises linearly over this many steps."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls toward 0 at maxSteps."""
    max_grad_norm: float = Field(1, ge=0)
    """Gradients are clipped to this norm. 0 turns clipping off."""


class Validation(Model):
    """When and how the validation sets are measured. The last step always is."""

    every_steps: Count = 10
    """Steps between validations."""
    at_start: bool = True
    """Validate before any training, as step 0."""
    samples_per_prompt: int = Field(1, ge=1, le=1024)
    """Completions of each row: the k of pass_at_k."""
    temperature: float | None = Field(None, ge=0, le=2)
    """By default 0 for one sample, else grpo.temperature."""
    max_new_tokens: Count | None = None
    """The longest completion. By default maxNewTokens of grpo or sft."""

    rules = (
        Rule(
            "at temperature 0 all samples are the same: raise it, or set samplesPerPrompt to 1",
            "self.samplesPerPrompt == 1 || !has(self.temperature) || self.temperature > 0.0",
            lambda self: self.samples_per_prompt == 1 or self.temperature != 0,
        ),
    )


SHARES = ["accuracy", "pass_at_k", "truncation_rate", "token_accuracy"]
NEVER_NEGATIVE = ["loss", "mean_tokens"]
LOWER_IS_BETTER = ["loss", "truncation_rate", TEACHER_KL]


class Stop(Model):
    """End the job when validation reaches a threshold, or stops improving. May be edited while the job runs."""

    metric: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=47)] | None = None
    """The validation metric to watch, such as accuracy, or reward_NAME for one term."""
    threshold: float | None = None
    """The value to reach. Reaching it exactly counts."""
    dataset: Label | None = None
    """The validation set to watch. By default the first."""
    direction: Literal["AtLeast", "AtMost"] | None = None
    """By default AtMost for loss, truncation_rate and teacher_kl, else AtLeast."""
    consecutive: Count = 1
    """This many validations in a row must pass."""
    confidence: float | None = Field(None, ge=0.5, lt=1)
    """The metric's one-sided bound at this level, such as 0.95, must reach the threshold, and not just its value."""
    patience: Count | None = None
    """End with NoImprovement after this many validations in a row without a new best. It needs no threshold."""
    min_delta: float = Field(0, ge=0)
    """For patience, a new best must beat the last by more than this."""
    required: bool = False
    """A job that ends below the threshold is Failed, with ThresholdMissed. Its checkpoints are kept."""

    rules = (
        Rule(
            "required needs a metric and a threshold",
            "!self.required || has(self.threshold)",
            lambda self: not self.required or self.threshold is not None,
        ),
        Rule(
            "metric and threshold go together: set both or neither. With patience, metric may stand alone",
            "has(self.threshold) ? has(self.metric) : !has(self.metric) || has(self.patience)",
            lambda self: self.metric if self.threshold is not None else not self.metric or self.patience,
        ),
        Rule(
            "confidence needs a metric and a threshold",
            "!has(self.confidence) || has(self.threshold)",
            lambda self: not self.confidence or self.threshold is not None,
        ),
        Rule(
            "minDelta needs patience",
            "self.minDelta == 0.0 || has(self.patience)",
            lambda self: not self.min_delta or self.patience,
        ),
        Rule(
            "this metric runs from 0 to 1, and so must the threshold: write 0.75 for 75%",
            f"!has(self.metric) || !has(self.threshold) || !(self.metric in {SHARES})"
            " || (self.threshold >= 0.0 && self.threshold <= 1.0)",
            lambda self: self.metric not in SHARES or 0 <= (self.threshold or 0) <= 1,
        ),
        Rule(
            "this metric is never negative, so the threshold cannot be",
            f"!has(self.metric) || !has(self.threshold) || !(self.metric in {NEVER_NEGATIVE}) || self.threshold >= 0.0",
            lambda self: self.metric not in NEVER_NEGATIVE or (self.threshold or 0) >= 0,
        ),
        Rule(
            "no number of rows can prove that a share is perfect: ease the threshold, or remove confidence",
            f"!has(self.confidence) || !has(self.metric) || !has(self.threshold) || !(self.metric in {SHARES})"
            " || self.threshold != ((has(self.direction) ? self.direction == 'AtMost'"
            f" : self.metric in {LOWER_IS_BETTER}) ? 0.0 : 1.0)",
            lambda self: (
                not self.confidence or self.metric not in SHARES or self.threshold != (self.sign(self.metric) > 0)
            ),
        ),
    )

    def sign(self, metric: str) -> int:
        """1 if more is better, and else -1."""
        direction = self.direction or ("AtMost" if metric in LOWER_IS_BETTER else "AtLeast")
        return 1 if direction == "AtLeast" else -1


class ErrorPolicy(Model):
    """What happens when a reward call or an episode fails."""

    retries: int = Field(2, ge=0, le=100)
    """How often a failed reward call or episode is tried again, with the replies that were already sampled."""
    reward: float = Field(0, ge=-1e9, le=1e9)
    """The reward of a reply on which your code fails at every try, unless its group has a lower one."""
    max_rate: float = Field(0.1, ge=0, le=1)
    """The share of recent samples that an outage may cost. Above it, the attempt saves a checkpoint and ends."""


class Checkpoint(Model):
    """When checkpoints are written, and which are kept. The last step is always saved."""

    every_steps: Count = 50
    """Steps between checkpoints."""
    keep_last: Count = 2
    """How many of the newest are kept."""
    keep_best: Natural = 1
    """How many of the best validated steps are saved and kept as well."""


class ResumeFrom(Model):
    """Go on from another run, with its optimizer state and its place in the data. That run is not changed."""

    job: ObjectName | None = None
    """An RLJob of this namespace. This job waits until it has finished or is suspended."""
    path: Line | None = None
    """A run folder, or one of its checkpoints, relative to the root of this job's claim."""

    rules = (exactly_one("job", "path"),)


class Wandb(Model):
    """Also log to Weights & Biases. Give WANDB_API_KEY through trainer.template."""

    project: Line = "rljob"
    """The project."""
    entity: Line | None = None
    """The team or user."""


class Logging(Model):
    """What is logged beside metrics.jsonl and Prometheus."""

    samples: Natural = 0
    """Completions written to samples.jsonl each step."""
    wandb: Wandb | None = None
    tensorboard: bool = False
    """Also write TensorBoard events, in the run folder."""
