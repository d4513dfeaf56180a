"""What a job starts from: the model, the data and the rewards."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from rljob_api.base import Count, Label, Line, Model, ObjectName, Rule, Text, exactly_one


class Lora(Model):
    """Train low-rank adapters and leave the model's own weights frozen."""

    rank: int = Field(16, ge=1, le=512)
    """Rank of each adapter."""
    alpha: float = Field(32, gt=0)
    """An adapter's output is scaled by alpha / rank."""
    targets: list[Line] | None = Field(None, min_length=1, max_length=64)
    """Names of the linear layers to adapt, such as q_proj. By default all but the output head."""


class Pretrained(Model):
    """The pretrained model to start from."""

    name: Line
    """A name on the Hugging Face hub, or a folder."""
    revision: Line | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the arithmetic; auto is what the hardware is fast at. Trained weights stay in float32."""
    chat_template: Text | None = None
    """A Jinja chat template that replaces the tokenizer's."""
    trust_remote_code: bool = False
    """Run the Python code in the model's repository."""
    lora: Lora | None = None


class ConfigMapKey(Model):
    """A file in a ConfigMap of the job's namespace."""

    name: ObjectName
    """The ConfigMap."""
    key: Annotated[str, Field(pattern=r"^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$", max_length=253)]
    """The key, which is read as a file name: train.csv."""


class Columns(Model):
    """The file's own names for its columns. Usual names are found without this."""

    prompt: Line | None = None
    """The column of prompts, as text or messages."""
    answer: Line | None = None
    """The column of right answers."""
    chosen: Line | None = None
    """The column of preferred replies."""
    rejected: Line | None = None
    """The column of the other replies."""


class Source(Model):
    """A data set in JSONL, JSON, CSV, TSV or Parquet."""

    uri: Line | None = None
    """A path or glob, or an https://, s3:// or hf:// address."""
    config_map: ConfigMapKey | None = None
    columns: Columns = Columns()
    limit: Count | None = None
    """Read only this many rows."""

    rules = (exactly_one("uri", "config_map"),)


class ValidationSource(Source):
    """A validation set."""

    name: Label
    """The set's name in metrics and in stop.dataset."""


class Data(Model):
    """The training and validation data, and how a row becomes a prompt."""

    train: Source
    validation: list[ValidationSource] = Field([], max_length=8)
    """Sets that are measured and never trained on."""
    system_prompt: Text | None = None
    """A system message for every prompt that has none."""
    prompt_template: Text | None = None
    """The user message. {column} is replaced by the row's value, and nothing else is evaluated."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are skipped and counted. Unset, a prompt that the model has no room for is an error."""
    shuffle: bool = True
    """Go through the training rows in a new order each epoch."""

    rules = (
        Rule(
            "each validation set needs its own name",
            "self.validation.all(a, self.validation.exists_one(b, a.name == b.name))",
            lambda self: len({source.name for source in self.validation}) == len(self.validation),
        ),
    )


class ExactMatch(Model):
    """1 when the completion is the answer, apart from letter case, spaces, quotes and a sentence's punctuation."""


class Math(Model):
    """1 when the completion's last answer is mathematically equal to the row's."""

    timeout_seconds: float = Field(5, gt=0, le=3600)
    """A completion that takes longer to check scores 0 and is counted."""


class Regex(Model):
    """1 when the pattern is found in the completion."""

    pattern: Line
    """A Python regular expression, in which a dot also matches a line break."""


class ScoringModel(Model):
    """The score of a reward model."""

    name: Line | None = None
    """A sequence classifier with one output: a name on the hub, or a folder."""
    from_job: ObjectName | None = None
    """An RLJob of this namespace that trains one. This job waits for it, then uses its best checkpoint."""
    revision: Line | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the Python code in the reward model's repository."""

    rules = (exactly_one("name", "from_job"),)

    def as_pretrained(self, like: Pretrained) -> Pretrained:
        """Once it has a name. It computes in the precision of `like`."""
        assert self.name, "fromJob is given as a folder by now"
        return Pretrained(
            name=self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, dtype=like.dtype
        )


class PythonFunction(Model):
    """A function with TRL's reward signature, sync or async."""

    function: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$", max_length=253)]
    """module:function, or module.function."""
    config_map: ObjectName | None = None
    """A ConfigMap whose keys are Python files. Unset, the module comes from the image."""
    timeout_seconds: float = Field(120, gt=0, le=86400)
    """A call, which scores one group, fails if it takes longer. errorPolicy says what happens then."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """Calls in flight. By default 64 in one process if the function is async, and else up to 8, one a process."""


REWARD_KINDS = ("math", "exact_match", "regex", "model", "python")


class Reward(Model):
    """One term of the reward."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$", max_length=40)] | None = None
    """The name in metrics. By default the kind."""
    weight: float = 1
    """The term's factor in the sum."""
    math: Math | None = None
    exact_match: ExactMatch | None = None
    regex: Regex | None = None
    model: ScoringModel | None = None
    python: PythonFunction | None = None

    rules = (exactly_one(*REWARD_KINDS),)

    @property
    def kind(self) -> str:
        return next(to_camel(kind) for kind in REWARD_KINDS if getattr(self, kind) is not None)

    @property
    def needs_answer(self) -> bool:
        return self.kind in ("math", "exactMatch")


def reward_names(rewards: list[Reward]) -> list[str]:
    """A name for each term. Terms that would share one are told apart by their place in the list."""
    names = [reward.name or reward.kind for reward in rewards]
    return [name if names.count(name) == 1 else f"{name}.{place}" for place, name in enumerate(names)]
