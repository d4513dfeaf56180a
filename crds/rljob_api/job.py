"""This module defines the RLJob, and the rules that span several of its sections."""

import math
import re
from collections.abc import Callable
from typing import Any, Final, Literal

from pydantic import ConfigDict, Field

from rljob_api.algorithms import ALGORITHMS, AlgorithmRow, StepShape
from rljob_api.base import Count, Model, Natural, Requirement, Rule, exactly_one
from rljob_api.environment import ENVIRONMENT, Environment, NamedEnvironment
from rljob_api.inputs import Data, Pretrained
from rljob_api.metric_rules import (
    NO_STOP,
    environments_rules,
    names_a_term,
    reported_metrics,
    rewards_rules,
    set_names_in_cel,
    sets_and_terms,
)
from rljob_api.placement import Export, Generation, Storage, Trainer
from rljob_api.rewards import TERM_METRIC, Reward, Terms, answer_checks, deciding, named
from rljob_api.sandbox import Sandbox
from rljob_api.spending import Budget
from rljob_api.status import Status
from rljob_api.training import (
    Checkpoint,
    Dpo,
    ErrorPolicy,
    Grpo,
    Logging,
    Optimizer,
    ResumeFrom,
    RewardModel,
    Sft,
    Stop,
    Teacher,
    Validation,
)

GROUP = "rljob.dev"
VERSION = "v1alpha1"
PLURAL = "rljobs"
API_VERSION: Final = "rljob.dev/v1alpha1"
EDITABLE_AT_ONCE = (
    "stop",
    "maxSteps",
    "budget",
    "suspend",
    "suspendAtStep",
    "backoffLimit",
    "activeDeadlineSeconds",
    "ttlSecondsAfterFinished",
    "export",
)
# An edit of these fields takes effect only in the next attempt, except for an edit of generation.replicas.
EDITABLE_BY_ATTEMPT = (
    "trainer",
    "generation",
    "optimizer",
    "validation.everySteps",
    "checkpoint",
    "logging",
    "errorPolicy",
)
EDITABLE = (*EDITABLE_AT_ONCE, *EDITABLE_BY_ATTEMPT)


def _transfer_is(transfer: str) -> str:
    return f"(has(self.generation.weightTransfer) && self.generation.weightTransfer == '{transfer}')"


class Spec(Model):
    """The spec says which model to train, on which data, and when to stop.

    Set exactly one of grpo, sft, dpo and rewardModel.
    """

    model: Pretrained
    data: Data = Data()
    grpo: Grpo | None = None
    reward_model: RewardModel | None = None
    sft: Sft | None = None
    dpo: Dpo | None = None
    rewards: list[Reward] = Field([], max_length=16)
    """A completion's reward is the weighted sum of these terms."""
    environment: Environment | None = None
    environments: list[NamedEnvironment] | None = Field(None, min_length=1, max_length=8)
    """Use this in place of environment to play each data set in an environment of its own.

    A set that no environment lists gets a single reply.
    """
    sandbox: Sandbox | None = None
    packages: list[Requirement] | None = Field(None, min_length=1, max_length=256)
    """pip installs these requirements for the code of rewards and environments, apart from rljob's own packages."""
    error_policy: ErrorPolicy = ErrorPolicy()
    optimizer: Optimizer = Optimizer()
    validation: Validation = Validation()
    stop: Stop | None = None
    budget: Budget | None = None
    checkpoint: Checkpoint = Checkpoint()
    resume_from: ResumeFrom | None = None
    export: Export | None = None
    logging: Logging = Logging()
    max_steps: Natural = 1000
    """The job ends at this step, unless the stop rule ends it earlier.

    At 0, the job only validates. It may be edited while the job runs.
    """
    seed: Natural = 0
    """This seed fixes the order of the data, newly initialized weights, and sampling by the transformers engine."""
    trainer: Trainer = Trainer()
    generation: Generation = Generation()
    storage: Storage = Storage()
    suspend: bool = False
    """If true, the job saves a checkpoint and deletes its pods. It resumes when this is false again."""
    suspend_at_step: Count | None = None
    """At this step the job validates, saves a checkpoint and deletes its pods.

    It resumes when this is raised or removed.
    """
    backoff_limit: Natural = 6
    """The job retries this many failed attempts. Evictions and preemptions do not count."""
    active_deadline_seconds: Count | None = None
    """The job fails if it has not finished this many seconds after it started or was last resumed."""
    ttl_seconds_after_finished: Natural | None = None
    """The RLJob is deleted this many seconds after it finished.

    Its checkpoints stay, unless storage.deleteWithJob is set.
    """

    rules = (
        exactly_one(*(row.field for row in ALGORITHMS)),
        *rewards_rules(),
        *environments_rules(),
        *sets_and_terms(),
        Rule(
            "data needs train or mixture, unless maxSteps is 0",
            "self.maxSteps == 0 || has(self.data.train) || has(self.data.mixture)"
            " || (has(self.environment) && has(self.environment.harbor))",
            lambda self: not self.max_steps or self.data.training or (self.environment and self.environment.harbor),
        ),
        Rule(
            "a job with maxSteps: 0 only validates, so it needs a set in data.validation",
            "self.maxSteps > 0 || size(self.data.validation) > 0",
            lambda self: self.max_steps or self.data.validation,
        ),
        Rule(
            "a job with maxSteps: 0 saves no model, so it has none to export",
            "self.maxSteps > 0 || !has(self.export)",
            lambda self: self.max_steps or not self.export,
        ),
        Rule(
            "stop needs a validation set to measure: add one to data.validation",
            "!has(self.stop) || (!has(self.stop.metric) && !has(self.stop.patience)) || size(self.data.validation) > 0",
            lambda self: not self.stop or not (self.stop.metric or self.stop.patience) or self.data.validation,
        ),
        Rule(
            "stop.dataset must name one of data.validation",
            "!has(self.stop) || !has(self.stop.dataset) || self.data.validation.exists(v, v.name == self.stop.dataset)",
            lambda self: not self.stop or self.stop.dataset in (None, *self.validation_names),
            cel_message=f"'stop.dataset must name one of data.validation: ' + {set_names_in_cel()}",
            explain=lambda self: f"stop.dataset must name one of data.validation: {', '.join(self.validation_names)}",
        ),
        Rule(
            "validation.endEarly needs grpo",
            "!self.validation.endEarly || has(self.grpo)",
            lambda self: not self.validation.end_early or self.grpo,
        ),
        *reported_metrics(),
        names_a_term(),
        Rule(
            "stop.consecutive is more than the validations that maxSteps and validation.everySteps allow",
            f"{NO_STOP} || self.stop.consecutive == 1 || self.stop.consecutive <= (self.validation.atStart ? 1 : 0)"
            " + (self.maxSteps + self.validation.everySteps - 1) / self.validation.everySteps",
            lambda self: (
                not self.stop_metric
                or self.stop.consecutive == 1
                or self.stop.consecutive <= self.validation.at_start - (-self.max_steps // self.validation.every_steps)
            ),
        ),
        Rule(
            "generation.weightTransfer: nccl needs the vllm engine, GPUs on both sides, and no LoRA",
            f"!{_transfer_is('nccl')} || (self.generation.engine == 'vllm'"
            " && self.generation.gpus > 0 && self.trainer.gpus > 0 && !has(self.model.lora))",
            lambda self: (
                self.generation.weight_transfer != "nccl"
                or (self.generation.engine == "vllm" and self.generation.gpus and self.trainer.gpus)
                and not self.model.lora
            ),
        ),
        Rule(
            "generation.colocate needs the vllm engine, and takes no weightTransfer: the GPUs are shared",
            f"!self.generation.colocate || (self.generation.engine == 'vllm' && !{_transfer_is('nccl')})",
            lambda self: (
                not self.generation.colocate
                or (self.generation.engine == "vllm" and self.generation.weight_transfer != "nccl")
            ),
        ),
        Rule(
            "generation.weightTransfer: volume needs a volume, and a job with storage.uri has none. Unset it",
            f"!has(self.storage.uri) || !{_transfer_is('volume')}",
            lambda self: not self.storage.uri or self.generation.weight_transfer != "volume",
        ),
        Rule(
            "a job with storage.uri has no volume, so export.uri cannot be a relative folder",
            "!has(self.storage.uri) || !has(self.export) || self.export.uri.contains('://')"
            " || self.export.uri.startsWith('/')",
            lambda self: not (self.storage.uri and self.export) or re.search("://|^/", self.export.uri),
        ),
        Rule(
            "generation.colocate: trainer.gpus must be a multiple of generation.gpus, the GPUs of one vLLM server",
            "!self.generation.colocate || self.generation.gpus == 0 || self.trainer.gpus % self.generation.gpus == 0",
            lambda self: not self.generation.colocate or self.trainer.gpus % max(self.generation.gpus, 1) == 0,
        ),
        Rule(
            "generation.autoscale needs vLLM in pods of its own, and an asynchronous job: set grpo.maxStaleness",
            "!has(self.generation.autoscale) || (self.generation.engine == 'vllm' && !self.generation.colocate"
            " && has(self.grpo) && self.grpo.maxStaleness > 0)",
            lambda self: not self.generation.autoscale or (self.vllm_replicas and self.step_shape.max_staleness),
        ),
    )

    @property
    def algorithm(self) -> AlgorithmRow:
        return next(row for row in ALGORITHMS if getattr(self, row.field) is not None)

    @property
    def algorithm_settings(self) -> Model:
        settings: Model = getattr(self, self.algorithm.field)
        return settings

    @property
    def step_shape(self) -> StepShape:
        return self.algorithm.shape(self.algorithm_settings)

    @property
    def stop_metric(self) -> str | None:
        return self.stop.metric if self.stop else None

    @property
    def validation_names(self) -> list[str]:
        return [source.name for source in self.data.validation]

    @property
    def watched_set(self) -> str:
        """Returns the name of the validation set that the job is judged on."""
        return (self.stop and self.stop.dataset) or next(iter(self.validation_names), "")

    @property
    def validation_new_tokens(self) -> int:
        """Returns the maximum number of tokens that are sampled after a validation prompt."""
        return (self.validation.max_new_tokens or self.step_shape.answer_tokens) if self.generates else 0

    @property
    def most_new_tokens(self) -> int:
        return max(self.step_shape.new_tokens, self.validation_new_tokens)

    @property
    def longest_sequence(self) -> int | None:
        """Returns the token limit for a prompt and all that follows it, or None if the spec sets no limit."""
        limits = [each.max_tokens for each in self.named_environments.values()]
        if self.has_single_turns:
            limits.append(self.data.max_prompt_tokens and self.data.max_prompt_tokens + self.most_new_tokens)
        return None if None in limits else max(filter(None, limits))

    def terms_for(self, dataset: str) -> Terms:
        return {name: term for name, term in named(self.rewards).items() if term.applies_to(dataset)}

    def term_names(self, dataset: str) -> list[str]:
        """Returns the names of the reward terms that apply to a data set, including the environment's own term."""
        return [*[ENVIRONMENT] * self.has_environment_term(dataset), *self.terms_for(dataset)]

    def term_weights(self, dataset: str) -> dict[str, float]:
        """Returns the weight of each of `term_names`. The environment's term has the weight 1."""
        terms = self.terms_for(dataset)
        return {name: terms[name].weight if name in terms else 1.0 for name in self.term_names(dataset)}

    def reward_range(self, dataset: str, metric: str) -> tuple[float, float] | None:
        """Returns the limits of the validation metric `reward` or `reward_NAME`, or None if its terms have none.

        A failed answer may score below the lower limit.
        """
        weights = self.term_weights(dataset) if metric == "reward" else {metric.removeprefix(TERM_METRIC): 1}
        terms = self.terms_for(dataset)
        if not weights or not all(name in terms and terms[name].scores_from_0_to_1 for name in weights):
            return None
        return math.fsum(min(each, 0) for each in weights.values()), math.fsum(
            max(each, 0) for each in weights.values()
        )

    def deciding(self, dataset: str) -> list[str]:
        """Returns the names of the reward terms that decide `accuracy` on a data set.

        A data set without such terms has no accuracy.
        """
        terms = self.terms_for(dataset)
        return (answer_checks(terms) or [ENVIRONMENT]) if self.has_environment_term(dataset) else deciding(terms)

    def deciding_instead(self, dataset: str) -> list[str]:
        """Returns the reward terms that decide `accuracy` in place of the environment, if an episode gets no reward."""
        terms = self.terms_for(dataset)
        if self.deciding(dataset) != [ENVIRONMENT]:
            return []
        return deciding(terms) or [name for name, term in terms.items() if term.is_users_own and term.correct is None]

    @property
    def names_images(self) -> bool:
        """Returns whether a setting says that the job has images. The data may have images without any setting."""
        sources = [*self.data.training.values(), *self.data.held_out]
        return bool(
            self.data.max_image_pixels or self.model.train_vision or any(each.columns.images for each in sources)
        )

    @property
    def named_environments(self) -> dict[str, Environment]:
        """Returns the job's environments, by name. The one in `environment` is named after that field."""
        if self.environment:
            return {ENVIRONMENT: self.environment}
        return {each.name: each for each in self.environments or []}

    def environment_name(self, dataset: str) -> str | None:
        """Returns the name of the environment in which a data set is played, or None if its rows get a single reply."""
        listing = (each.name for each in self.environments or [] if dataset in each.datasets)
        return ENVIRONMENT if self.environment else next(listing, None)

    def environment_for(self, dataset: str) -> Environment | None:
        return self.named_environments.get(self.environment_name(dataset) or "")

    def map_environments(self, change: Callable[[Any], Environment]) -> "Spec":
        return self.replace(
            environment=self.environment and change(self.environment),
            environments=self.environments and list(map(change, self.environments)),
        )

    def has_environment_term(self, dataset: str) -> bool:
        return bool((environment := self.environment_for(dataset)) and environment.gives_reward)

    @property
    def has_single_turns(self) -> bool:
        """Returns whether the rows of some data set get a single reply, and are played in no environment."""
        return not self.named_environments or not all(map(self.environment_name, self.data.set_names))

    @property
    def environments_in_pods(self) -> dict[str, Environment]:
        """Returns the environments whose code runs in the environment pods, all of which serve all of them."""
        return {name: each for name, each in self.named_environments.items() if each.replicas}

    @property
    def has_harbor(self) -> bool:
        return any(each.harbor for each in self.named_environments.values())

    @property
    def sandboxes(self) -> Sandbox | None:
        """Returns the settings of the job's sandboxes, or None if the job has no use for any."""
        is_implied = self.has_harbor or any(reward.code for reward in self.rewards)
        return self.sandbox or (Sandbox() if is_implied else None)

    def episode_tokens(self, model_length: int, environment: Environment | None = None) -> int:
        """Returns the maximum number of tokens in a conversation with one environment or, by default, with any."""
        among = [environment] if environment else self.named_environments.values()
        most = max(each.most_tokens(self.data.max_prompt_tokens or 0, self.most_new_tokens) for each in among)
        return min(most, model_length)

    @property
    def generates(self) -> bool:
        return self.algorithm.generates == "always" or bool(self.rewards)

    @property
    def teacher(self) -> Teacher | None:
        return self.grpo.teacher if self.grpo else None

    @property
    def teacher_replicas(self) -> int:
        """Returns the number of vLLM pods that serve the teacher."""
        return self.teacher.replicas if self.teacher and self.uses_vllm else 0

    @property
    def uses_vllm(self) -> bool:
        return self.generates and self.generation.engine == "vllm"

    @property
    def colocated(self) -> bool:
        return self.uses_vllm and self.generation.colocate

    @property
    def vllm_replicas(self) -> int:
        """Returns the number of separate vLLM pods that generate text. vLLM inside a trainer pod does not count."""
        return self.generation.replicas if self.uses_vllm and not self.colocated else 0

    @property
    def vllm_gpus(self) -> int:
        """Returns the number of GPUs of one vLLM server. A colocated server runs on the CPU if the trainer does."""
        if not self.colocated:
            return self.generation.gpus
        return max(self.generation.gpus, 1) if self.trainer.gpus else 0

    def sends_adapter(self, *, has_experts: bool) -> bool:
        """Returns whether vLLM gets a LoRA adapter. Its CPU build cannot adapt experts, and so gets merged weights."""
        return bool(self.model.lora) and bool(self.vllm_gpus or not has_experts)

    @property
    def gpus(self) -> int:
        """Returns the total number of GPUs of an attempt's pods, not counting GPUs that a pod template adds."""
        teaching = self.teacher_replicas * self.teacher.gpus if self.teacher else 0
        return self.trainer.replicas * self.trainer.gpus + self.vllm_replicas * self.generation.gpus + teaching

    def with_vllm_replicas(self, replicas: int) -> "Spec":
        """Returns the spec with the given number of vLLM replicas, or the nearest that generation.autoscale allows."""
        if limits := self.generation.autoscale:
            replicas = min(max(replicas, limits.min_replicas), limits.max_replicas)
        return self.replace(generation=self.generation.replace(replicas=replicas))

    @property
    def config_maps(self) -> list[str]:
        sources = [*self.data.training.values(), *self.data.held_out]
        names = {source.config_map.name for source in sources if source.config_map}
        return sorted(names | self.code_maps)

    @property
    def code_maps(self) -> set[str]:
        """Returns the names of the ConfigMaps that Python code is imported from."""
        users = filter(None, [*self.named_environments.values(), *(reward.python for reward in self.rewards)])
        return {user.config_map for user in users if user.config_map}

    @property
    def upstream_jobs(self) -> list[str]:
        """Returns the names of the jobs whose reward models this job uses."""
        return sorted({r.model.from_job for r in self.rewards if r.model and r.model.from_job})

    @property
    def policy_jobs(self) -> list[str]:
        """Returns the names of the jobs that supply this job's starting model or its teacher."""
        return sorted({model.from_job for model in (self.model, self.teacher) if model and model.from_job})

    @property
    def awaited_jobs(self) -> list[str]:
        return [*self.upstream_jobs, *self.policy_jobs, *filter(None, [self.resumed_job])]

    @property
    def resumed_job(self) -> str | None:
        return self.resume_from.job if self.resume_from else None


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}


# A job's name is the prefix of Service names, which are DNS-1035 labels, and of StatefulSet names, which have at most
# 52 characters.
_NAME = "^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$"


def name_from(text: str) -> str:
    """Returns a valid RLJob name that is made from any text, such as a file's name."""
    return re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", text.lower()))[:40].strip("-") or "job"


class RLJob(Model):
    """An RLJob post-trains a language model until its validation score reaches a threshold."""

    api_version: Literal["rljob.dev/v1alpha1"]
    kind: Literal["RLJob"]
    metadata: Metadata
    spec: Spec
    status: Status = Status()

    rules = (
        Rule(
            "metadata.name also names Services and pods, so it must start with a letter and have at most 40"
            " lower-case letters, digits and hyphens",
            f"self.metadata.name.matches('{_NAME}')",
            lambda self: re.fullmatch(_NAME, self.metadata.name),
        ),
        Rule(
            "resumeFrom.job names this job itself. For an earlier job of the same name, use resumeFrom.path",
            "!has(self.spec.resumeFrom) || !has(self.spec.resumeFrom.job)"
            " || self.spec.resumeFrom.job != self.metadata.name",
            lambda self: self.spec.resumed_job != self.metadata.name,
        ),
        Rule(
            "model.fromJob names this job itself, which would wait for ever",
            "!has(self.spec.model.fromJob) || self.spec.model.fromJob != self.metadata.name",
            lambda self: self.spec.model.from_job != self.metadata.name,
        ),
    )
