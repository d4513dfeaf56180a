"""This module defines how a job trains, and when it stops."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Count, FreeForm, Label, Line, Model, Natural, ObjectName, Rule, exactly_one
from rljob_api.inputs import FrozenModel

TEACHER_KL = "teacher_kl"


class Advantage(Model):
    """These settings say how rewards become advantages. A group is the set of completions of one prompt."""

    leave_one_out: bool = False
    """If true, a completion's baseline is the mean reward of the other completions in its group, and not of the whole
    group.
    """
    normalize: bool = True
    """If true, advantages are divided by the standard deviation of the group's rewards."""
    per_reward: bool = False
    """If true, each reward term is normalized within its group before the terms are weighted and summed, as in GDPO."""

    rules = (
        Rule(
            "perReward normalizes each reward term, so it cannot go with normalize: false",
            "!self.perReward || self.normalize",
            lambda self: not self.per_reward or self.normalize,
        ),
    )


class Loss(Model):
    """These settings configure the policy loss."""

    objective: Literal["ppo", "cispo", "dppo", "sapo"] = "ppo"
    """ppo clips the update. cispo clips only the importance weight of each token. dppo leaves out a token whose
    probability has moved too far from the engine's. sapo replaces clipping by a smooth gate.
    """
    ratio_level: Literal["token", "sequence"] = "token"
    """token gives each token its own probability ratio. sequence gives a whole completion one ratio, as GSPO does."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 - clipLow. With dppo, a probability may fall by this much."""
    clip_high: float = Field(0.2, ge=0)
    """The probability ratio is clipped above at 1 + clipHigh. With dppo, a probability may rise by this much."""
    dual_clip: float | None = Field(None, gt=1)
    """The loss of a token with a negative advantage is at most this multiple of the advantage's size."""
    importance_sampling: Literal["none", "full", "truncate", "mask"] | None = None
    """This chooses how the loss corrects for the difference between the engine's and the trainer's distributions.

    With dppo, the default is full. With any other objective, it is truncate if maxStaleness is above 0, and otherwise
    none.
    """
    importance_min: float | None = Field(None, ge=0)
    """With importanceSampling: mask, a token whose importance weight is below this is left out. The default is 0.5."""
    importance_max: float | None = Field(None, gt=0)
    """This is the largest importance weight that truncate and mask allow. The default is 2."""
    kl_coefficient: float = Field(0, ge=0)
    """This weighs the KL penalty against the starting model. At 0, no reference model is loaded."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """The KL penalty uses this estimator of the KL divergence."""
    entropy_coefficient: float = Field(0, ge=0)
    """The mean entropy of the policy, times this weight, is subtracted from the loss. It keeps the model exploring."""
    normalize: Literal["token", "sequence"] = "token"
    """With token, every token weighs the same in the loss. With sequence, every completion does."""

    rules = (
        Rule(
            "only the objective ppo takes dualClip or ratioLevel: sequence",
            "self.objective == 'ppo' || (!has(self.dualClip) && self.ratioLevel == 'token')",
            lambda self: self.objective == "ppo" or (self.dual_clip is None and self.ratio_level == "token"),
        ),
        Rule(
            "with dppo, clipHigh limits the rise of a probability, so it must be at most 1",
            "self.objective != 'dppo' || self.clipHigh <= 1.0",
            lambda self: self.objective != "dppo" or self.clip_high <= 1,
        ),
        Rule(
            "sapo does not clip, so it takes neither clipLow nor clipHigh",
            "self.objective != 'sapo' || (self.clipLow == 0.2 && self.clipHigh == 0.2)",
            lambda self: self.objective != "sapo" or self.clip_low == self.clip_high == 0.2,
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

    @property
    def correction(self) -> str:
        """Returns the kind of importance sampling. DPPO's ratio is by definition taken against the engine."""
        return self.importance_sampling or ("full" if self.objective == "dppo" else "none")

    @property
    def needs_every_sample(self) -> bool:
        """Returns whether even a sample with an advantage of 0 has a gradient."""
        return bool(self.kl_coefficient or self.entropy_coefficient)


class DynamicSampling(Model):
    """With dynamic sampling, a group whose rewards are all equal is replaced, since it gives no gradient."""

    max_rounds: int = Field(8, ge=2, le=1000)
    """A step samples at most this many times promptsPerStep groups, and then trains on the groups that it has."""


class Overlong(Model):
    """These settings handle completions that come near maxNewTokens, or are cut off there."""

    buffer_tokens: Natural = 0
    """The penalty grows linearly over this many tokens before maxNewTokens."""
    penalty: float = Field(1, ge=0)
    """This is subtracted from the reward of a completion that reaches maxNewTokens, if bufferTokens is above 0."""
    filter: bool = False
    """If true, completions that were cut off are left out of the loss."""


class Teacher(FrozenModel):
    """With a teacher, the job does on-policy distillation from a model with the same vocabulary.

    With the transformers engine, the teacher has no pods of its own.
    """

    weight: float = Field(1, gt=0)
    """Each token's advantage gains this weight times the teacher's log-probability minus the sampling model's."""
    replicas: int = Field(1, ge=1, le=1000)
    """This many vLLM pods serve the teacher."""
    gpus: int = Field(1, ge=0, le=72)
    """Each teacher pod uses this many GPUs, with tensor parallelism. At 0 it runs on the CPU."""
    args: list[Line] = Field([], max_length=128)
    """These arguments are added to the teacher's vllm serve command."""
    template: FreeForm | None = None
    """This partial pod template is merged into the teacher's pods. The container is named teacher."""


class Grpo(Model):
    """With grpo, the job trains the model by reinforcement learning, with Group Relative Policy Optimization."""

    prompts_per_step: Count = 32
    """Each step uses this many data rows."""
    generations_per_prompt: int = Field(8, ge=2, le=1024)
    """This many completions are sampled for each row.

    They are compared with each other, so there must be at least two.
    """
    max_new_tokens: Count = 512
    """A completion has at most this many tokens."""
    stop_strings: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(None, max_length=16)
    """A completion also ends with the token that completes one of these strings. The string stays in the completion."""
    temperature: float = Field(1, ge=0.01, le=2)
    """Completions are sampled at this temperature."""
    top_p: float = Field(1, gt=0, le=1)
    """Sampling uses only the likeliest tokens whose probabilities add up to this value."""
    updates_per_step: Count = 1
    """A step's completions are split into this many optimizer updates."""
    max_staleness: int = Field(0, ge=0, le=64)
    """Generation may run this many steps ahead of training. At 0, the job is synchronous."""
    prompt_selection: Literal["uniform", "adaptive"] = "uniform"
    """uniform takes every row once in each epoch. adaptive prefers the rows whose groups are likely to have unequal
    rewards, since only such groups teach anything.
    """
    dynamic_sampling: DynamicSampling | None = None
    overlong: Overlong = Overlong()
    advantage: Advantage = Advantage()
    loss: Loss = Loss()
    router_replay: bool = True
    """If true, a mixture of experts is trained through the experts that the engine chose, where it reports them."""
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
        Rule(
            "advantage.perReward rescales a whole step's advantages, so it cannot go with a teacher",
            "!self.advantage.perReward || !has(self.teacher)",
            lambda self: not (self.advantage.per_reward and self.teacher),
        ),
    )

    @property
    def effective_loss(self) -> Loss:
        if self.max_staleness and self.loss.importance_sampling is None and self.loss.objective != "dppo":
            return self.loss.replace(importance_sampling="truncate")
        return self.loss


class RewardModel(Model):
    """With rewardModel, the job trains a Bradley-Terry reward model on preference pairs."""

    pairs_per_step: Count = 32
    """Each step uses this many preference pairs."""
    max_tokens: Count = 2048
    """A conversation with more tokens than this is cut and counted.

    If the two sides of a pair become equal, the pair is skipped and counted.
    """


class Sft(Model):
    """With sft, the job does supervised fine-tuning on the assistant's turns.

    If the job has rewards, validation also generates answers.
    """

    samples_per_step: Count = 32
    """Each step uses this many data rows."""
    max_tokens: Count = 4096
    """A conversation with more tokens than this is cut and counted.

    If no token to train on remains, the conversation is skipped and counted.
    """
    max_new_tokens: Count = 512
    """An answer that validation generates has at most this many tokens."""


class Dpo(Model):
    """With dpo, the job does Direct Preference Optimization. The starting model is the reference model."""

    pairs_per_step: Count = 32
    """Each step uses this many preference pairs."""
    max_tokens: Count = 2048
    """A conversation with more tokens than this is cut and counted.

    If the two sides of a pair become equal, the pair is skipped and counted.
    """
    beta: float = Field(0.1, gt=0)
    """A higher beta keeps the model closer to the starting model."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """sigmoid is the standard DPO loss. ipo pulls the mean margin per token to 1 / (2 beta), and no further."""
    sft_weight: float = Field(0, ge=0)
    """The SFT loss of the chosen replies is added to the loss, with this weight."""


class Optimizer(Model):
    """These settings configure the AdamW optimizer and its learning-rate schedule.

    An edit takes effect in the next attempt, which keeps the optimizer's saved moments.
    """

    learning_rate: float = Field(1e-6, ge=0)
    """This is the peak learning rate."""
    weight_decay: float = Field(0, ge=0)
    """This decoupled weight decay applies only to weight matrices."""
    warmup_steps: Natural = 0
    """The learning rate rises linearly over this many steps."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """With linear or cosine, the learning rate falls toward 0 at maxSteps."""
    max_grad_norm: float = Field(1, ge=0)
    """Gradients are clipped to this norm. 0 turns clipping off."""
    router_balance: float = Field(0, ge=0)
    """This is the weight of the load-balancing loss of a mixture of experts.

    Above 0, each update takes one more forward pass.
    """


class Validation(Model):
    """These settings say when and how the validation sets are measured. The last step is always validated."""

    every_steps: Count = 10
    """The job validates at every multiple of this step count. An edit takes effect in the next attempt."""
    at_start: bool = True
    """If true, the job validates the starting model before any training, as step 0."""
    samples_per_prompt: int = Field(1, ge=1, le=1024)
    """Validation samples this many completions for each row. This is the k of pass_at_k."""
    temperature: float | None = Field(None, ge=0, le=2)
    """Validation samples at this temperature.

    The default is 0 for one sample per prompt, and otherwise grpo.temperature.
    """
    max_new_tokens: Count | None = None
    """A validation completion has at most this many tokens. The default is maxNewTokens of grpo or sft."""
    end_early: bool = False
    """If true, a validation of a GRPO job ends as soon as it can neither pass the stop rule nor be among the best."""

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
    """The stop rule ends the job when validation reaches a threshold, or stops improving.

    It may be edited while the job runs.
    """

    metric: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=47)] | None = None
    """The rule watches this validation metric, such as accuracy, or reward_NAME for one reward term."""
    threshold: float | None = None
    """The metric must reach this value. Reaching it exactly counts."""
    dataset: Label | None = None
    """The rule watches this validation set. The default is the first set."""
    direction: Literal["AtLeast", "AtMost"] | None = None
    """This says on which side of the threshold the metric passes.

    The default is AtMost for loss, truncation_rate and teacher_kl, and otherwise AtLeast.
    """
    consecutive: Count = 1
    """This many validations in a row must pass."""
    confidence: float | None = Field(None, ge=0.5, lt=1)
    """If this is set, such as to 0.95, the metric's one-sided confidence bound at this level must reach the threshold,
    and not just its value.
    """
    patience: Count | None = None
    """The job ends with NoImprovement after this many validations in a row without a new best value.

    This needs no threshold.
    """
    min_delta: float = Field(0, ge=0)
    """For patience, a new best value must beat the previous best by more than this."""
    required: bool = False
    """If true, a job that ends without reaching the threshold is Failed, with ThresholdMissed.

    Its checkpoints are kept.
    """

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
        """Returns 1 if a higher value of the metric is better, and otherwise -1."""
        direction = self.direction or ("AtMost" if metric in LOWER_IS_BETTER else "AtLeast")
        return 1 if direction == "AtLeast" else -1


class ErrorPolicy(Model):
    """These settings say what happens when a reward call or an episode fails."""

    retries: int = Field(2, ge=0, le=100)
    """A failed reward call or episode is retried this many times, with the replies that were already sampled."""
    reward: float = Field(0, ge=-1e9, le=1e9)
    """A reply on which your code fails at every try gets this reward, or its group's lowest reward if that is lower."""
    max_rate: float = Field(0.1, ge=0, le=1)
    """An outage may cost at most this share of recent samples. Above that, the attempt saves a checkpoint and ends."""


class Checkpoint(Model):
    """These settings say when checkpoints are written, and which are kept. The last step is always saved."""

    every_steps: Count = 50
    """The job saves a checkpoint at every multiple of this step count."""
    every_minutes: Count = 20
    """The job also saves a checkpoint before this many minutes of training would be at risk."""
    keep_last: Count = 2
    """This many of the newest checkpoints are kept."""
    keep_best: Natural = 1
    """The checkpoints of this many best validated steps are also saved and kept."""


class ResumeFrom(Model):
    """With resumeFrom, the job continues another run, with that run's optimizer state and position in the data.

    The other run is not changed.
    """

    job: ObjectName | None = None
    """This names an RLJob in the same namespace. This job waits until that job has finished or is suspended."""
    path: Line | None = None
    """This is a run folder or one of its checkpoints, as an s3:// or gs:// address or as a path.

    A path is relative to storage.uri, or to the root of this job's PersistentVolumeClaim.
    """

    rules = (exactly_one("job", "path"),)


class Wandb(Model):
    """With wandb, metrics are also logged to Weights & Biases. Set WANDB_API_KEY in trainer.template."""

    project: Line = "rljob"
    """The run is logged to this project."""
    entity: Line | None = None
    """The project belongs to this team or user."""


class Logging(Model):
    """These settings say what is logged in addition to metrics.jsonl and the Prometheus metrics."""

    samples: Natural = 0
    """Each step writes this many completions to samples.jsonl."""
    wandb: Wandb | None = None
    tensorboard: bool = False
    """If true, TensorBoard events are also written to the run folder."""
