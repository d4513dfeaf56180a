"""What a job starts from: the model and the data."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from rljob_api.base import Count, FreeForm, Label, Line, Model, Natural, ObjectName, Rule, Text, exactly_one

TRAIN = "train"  # the name of data.train among the sets
Split = Literal["train", "validation", "test"]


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

    name: Line = Field(default_factory=str, exclude_if=lambda name: not name)  # the trainer fills it in for fromJob
    """A name on the Hugging Face hub, a folder, or an s3:// folder. A folder may hold a LoRA adapter."""
    from_job: ObjectName | None = None
    """In place of name: an RLJob of this namespace. This job waits for it, then starts from its best model."""
    revision: Line | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the arithmetic; auto is what the hardware is fast at. Trained weights stay in float32."""
    chat_template: Text | None = None
    """A Jinja chat template that replaces the tokenizer's."""
    chat_template_kwargs: FreeForm | None = None
    """Variables for the chat template, such as enable_thinking: false."""
    trust_remote_code: bool = False
    """Run the Python code in the model's repository."""
    lora: Lora | None = None

    rules = (
        Rule(
            "set exactly one of name, fromJob",
            "has(self.name) != has(self.fromJob)",
            lambda self: bool(self.name) != bool(self.from_job),
        ),
    )


class FrozenModel(Model):
    """A model that a job only runs."""

    name: Line | None = None
    """A name on the hub, a folder, or an s3:// folder."""
    from_job: ObjectName | None = None
    """An RLJob of this namespace that trains one. This job waits for it, then uses its best checkpoint."""
    revision: Line | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the Python code in this model's repository."""

    rules = (exactly_one("name", "from_job"),)

    def as_pretrained(self, like: Pretrained) -> Pretrained:
        """Once it has a name. It computes in the precision of `like`."""
        assert self.name, "fromJob is given as a folder by now"
        return Pretrained(
            name=self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, dtype=like.dtype
        )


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
    """The column of right answers. A list holds answers that are all right."""
    system: Line | None = None
    """The column of each row's own system prompt. Only SFT reads it without being told."""
    tools: Line | None = None
    """The column of tool schemas, for the chat template. Unset, every algorithm but GRPO reads a column named tools."""
    completion: Line | None = None
    """The column of replies that SFT learns, as text or messages."""
    chosen: Line | None = None
    """The column of preferred replies."""
    rejected: Line | None = None
    """The column of the other replies."""


class Seeds(Model):
    """Rows whose only column is seed, for an environment that makes up its own tasks."""

    first: Natural = 0
    """The first seed. Start a validation set past those that are trained on."""
    count: int = Field(ge=1, le=1_000_000)
    """Rows."""


class Source(Model):
    """A data set in JSONL, JSON, CSV, TSV or Parquet."""

    uri: Line | None = None
    """A path or glob, or an https://, s3:// or hf:// address."""
    config_map: ConfigMapKey | None = None
    seeds: Seeds | None = None
    columns: Columns = Columns()
    limit: Count | None = None
    """Read only this many rows."""
    system_prompt: Text | None = None
    """In place of data.systemPrompt, for this set."""
    prompt_template: Text | None = None
    """In place of data.promptTemplate, for this set."""

    rules = (exactly_one("uri", "config_map", "seeds"),)


class ValidationSource(Source):
    """A validation or test set."""

    name: Label
    """The set's name in metrics and in stop.dataset."""


class MixtureSource(Source):
    """One of several training sets."""

    name: Label
    """The set's name in metrics and in a reward's datasets. A validation set may have the same."""
    weight: float = Field(1, gt=0)
    """Its share of the prompts is its weight over the sum of all, whatever the sizes of the sets."""


class Data(Model):
    """The training and validation data, and how a row becomes a prompt."""

    train: Source | None = None
    mixture: list[MixtureSource] | None = Field(None, min_length=1, max_length=16)
    """Several training sets, in place of train."""
    validation: list[ValidationSource] = Field([], max_length=8)
    """Sets that are measured and never trained on."""
    test: list[ValidationSource] = Field([], max_length=8)
    """Sets that are measured once, on the model of the last step, and decide nothing."""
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
        Rule(
            "each test set needs its own name",
            "self.test.all(a, self.test.exists_one(b, a.name == b.name))",
            lambda self: len({source.name for source in self.test}) == len(self.test),
        ),
        Rule(
            "each set of the mixture needs its own name",
            "!has(self.mixture) || self.mixture.all(a, self.mixture.exists_one(b, a.name == b.name))",
            lambda self: len({source.name for source in self.mixture or []}) == len(self.mixture or []),
        ),
        Rule(
            "set train or mixture, not both",
            "!has(self.train) || !has(self.mixture)",
            lambda self: not (self.train and self.mixture),
        ),
    )

    @property
    def training(self) -> dict[str, Source]:
        """The training sets, by name."""
        return {TRAIN: self.train} if self.train else {source.name: source for source in self.mixture or []}

    @property
    def held_out(self) -> list[ValidationSource]:
        return [*self.validation, *self.test]

    @property
    def set_names(self) -> list[str]:
        return list(dict.fromkeys([*self.training, *(source.name for source in self.held_out)]))

    def map_sources(self, change: Callable[[Any], Source]) -> Self:
        """`change` keeps each source's own class."""
        return self.replace(
            train=self.train and change(self.train),
            mixture=self.mixture and list(map(change, self.mixture)),
            validation=list(map(change, self.validation)),
            test=list(map(change, self.test)),
        )

    def for_source(self, source: Source) -> Self:
        """Returns the settings of that set alone, with its own system prompt and template where it has them."""
        return self.replace(
            train=None,
            mixture=None,
            validation=[],
            test=[],
            system_prompt=source.system_prompt or self.system_prompt,
            prompt_template=source.prompt_template or self.prompt_template,
        )
