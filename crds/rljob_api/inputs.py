"""This module defines what a job starts from: the model and the data."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from rljob_api.base import Count, FreeForm, Label, Line, Model, Natural, ObjectName, Rule, Text, exactly_one

TRAIN = "train"  # Metrics and rewards refer to data.train by this name.
Split = Literal["train", "validation", "test"]


# Beside the names of linear layers, `Lora.targets` takes these two names of groups.
ALL_LINEAR = "all-linear"
EXPERTS = "experts"


class Lora(Model):
    """With lora, the job trains low-rank adapters and leaves the model's own weights frozen."""

    rank: int = Field(16, ge=1, le=512)
    """Each adapter has this rank."""
    alpha: float = Field(32, gt=0)
    """An adapter's output is scaled by alpha / rank."""
    targets: list[Line] | None = Field(None, min_length=1, max_length=64)
    """The linear layers with these names, such as q_proj, get adapters.

    The name all-linear stands for all linear layers of the language model but the output head, and the name experts
    for the experts of a mixture of experts. By default, both get adapters.
    """


class Pretrained(Model):
    """Training starts from this pretrained model. Set exactly one of name and fromJob."""

    # If fromJob is set, the trainer fills in the name.
    name: Line = Field(default_factory=str, exclude_if=lambda name: not name)
    """This is the model's name on the Hugging Face Hub, a folder, or an s3:// folder.

    A folder may hold a LoRA adapter.
    """
    from_job: ObjectName | None = None
    """This names an RLJob in the same namespace. This job waits for that job, and then starts from its best model."""
    revision: Line | None = None
    """The model is loaded from this branch, tag or commit on the Hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The model computes in this precision. auto chooses the one that is fast on the hardware.

    Trained weights stay in float32.
    """
    chat_template: Text | None = None
    """This Jinja chat template replaces the tokenizer's own."""
    chat_template_kwargs: FreeForm | None = None
    """These variables are passed to the chat template, such as enable_thinking: false."""
    trust_remote_code: bool = False
    """If true, the job may run the Python code in this model's repository."""
    lora: Lora | None = None
    train_vision: bool = False
    """If true, the vision tower is trained too. By default it stays frozen."""

    rules = (
        Rule(
            "trainVision trains the tower's own weights, so it cannot be combined with lora",
            "!self.trainVision || !has(self.lora)",
            lambda self: not (self.train_vision and self.lora),
        ),
        Rule(
            "set exactly one of name, fromJob",
            "has(self.name) != has(self.fromJob)",
            lambda self: bool(self.name) != bool(self.from_job),
        ),
    )


class FrozenModel(Model):
    """A FrozenModel is a model that a job runs, but does not train."""

    name: Line | None = None
    """This is the model's name on the Hugging Face Hub, a folder, or an s3:// folder."""
    from_job: ObjectName | None = None
    """This names an RLJob in the same namespace that trains the model.

    This job waits for that job, and then uses its best checkpoint.
    """
    revision: Line | None = None
    """The model is loaded from this branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """If true, the job may run the Python code in this model's repository."""

    rules = (exactly_one("name", "from_job"),)

    def as_pretrained(self, like: Pretrained) -> Pretrained:
        """Returns this model as a Pretrained with the precision of `like`. The caller must have resolved fromJob."""
        assert self.name, "fromJob is given as a folder by now"
        return Pretrained(
            name=self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, dtype=like.dtype
        )


class ConfigMapKey(Model):
    """The data is a file in a ConfigMap of the job's namespace."""

    name: ObjectName
    """This is the name of the ConfigMap."""
    key: Annotated[str, Field(pattern=r"^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$", max_length=253)]
    """This key holds the data. It is read as a file name, such as train.csv."""


class Columns(Model):
    """These settings say which columns of the file to read. Columns with common names are found without them."""

    prompt: Line | None = None
    """This column holds the prompts, as text or as messages."""
    answer: Line | None = None
    """This column holds the correct answers. If a value is a list, each of its answers is correct."""
    system: Line | None = None
    """This column holds each row's own system prompt. If this is unset, only SFT looks for such a column."""
    tools: Line | None = None
    """This column holds tool schemas for the chat template.

    If this is unset, every algorithm but GRPO reads a column named tools.
    """
    completion: Line | None = None
    """This column holds the replies that SFT trains on, as text or as messages."""
    chosen: Line | None = None
    """This column holds the preferred reply of each pair."""
    rejected: Line | None = None
    """This column holds the rejected reply of each pair."""
    images: Line | None = None
    """This column holds each row's image or list of images: paths, addresses, data URLs, or the bytes of files.

    If this is unset, a column named image or images is read.
    """


class Seeds(Model):
    """With seeds, the rows have only a column named seed. Use it for an environment that makes up its own tasks."""

    first: Natural = 0
    """This is the first seed. Start a validation set after the seeds that are trained on."""
    count: int = Field(ge=1, le=1_000_000)
    """The set has this many rows."""


class Source(Model):
    """This data set is read from files such as JSONL, JSON, CSV, TSV or Parquet.

    Set exactly one of uri, configMap and seeds.
    """

    uri: Line | None = None
    """This is the data's path or glob, or its https://, s3:// or hf:// address."""
    config_map: ConfigMapKey | None = None
    seeds: Seeds | None = None
    columns: Columns = Columns()
    limit: Count | None = None
    """Only this many rows are read."""
    system_prompt: Text | None = None
    """This system prompt replaces data.systemPrompt for this set."""
    prompt_template: Text | None = None
    """This template replaces data.promptTemplate for this set."""

    rules = (exactly_one("uri", "config_map", "seeds"),)


class ValidationSource(Source):
    """This data set is used for validation or testing."""

    name: Label
    """Metrics and stop.dataset refer to the set by this name."""


class MixtureSource(Source):
    """This data set is one of several training sets."""

    name: Label
    """Metrics and a reward's datasets refer to the set by this name. A validation set may have the same name."""
    weight: float = Field(1, gt=0)
    """The set's share of the prompts is this weight divided by the sum of all weights, whatever the sizes of the sets.
    """


class Data(Model):
    """These settings name the training, validation and test data, and say how a row becomes a prompt."""

    train: Source | None = None
    mixture: list[MixtureSource] | None = Field(None, min_length=1, max_length=16)
    """The job trains on a mixture of these sets. Use this in place of train."""
    validation: list[ValidationSource] = Field([], max_length=8)
    """These sets are measured during training, and are never trained on."""
    test: list[ValidationSource] = Field([], max_length=8)
    """These sets are measured once at the end, on the model that ships. Their scores decide nothing."""
    system_prompt: Text | None = None
    """This system message is added to every prompt that has none."""
    prompt_template: Text | None = None
    """This template makes the user message. {column} is replaced by the row's value in that column, and nothing else is
    evaluated.
    """
    max_prompt_tokens: Count | None = None
    """Prompts with more tokens than this are skipped and counted.

    If this is unset, a prompt that is too long for the model is an error.
    """
    max_image_pixels: int | None = Field(None, ge=2**12)
    """The model sees each image at up to about this many pixels. By default, the model's own processor decides."""
    shuffle: bool = True
    """If true, each epoch goes through the training rows in a new order."""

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
        """Returns the training sets, by name."""
        return {TRAIN: self.train} if self.train else {source.name: source for source in self.mixture or []}

    @property
    def held_out(self) -> list[ValidationSource]:
        return [*self.validation, *self.test]

    @property
    def set_names(self) -> list[str]:
        return list(dict.fromkeys([*self.training, *(source.name for source in self.held_out)]))

    def map_sources(self, change: Callable[[Any], Source]) -> Self:
        """Returns the data settings with `change` applied to every data set. `change` must keep each set's class."""
        return self.replace(
            train=self.train and change(self.train),
            mixture=self.mixture and list(map(change, self.mixture)),
            validation=list(map(change, self.validation)),
            test=list(map(change, self.test)),
        )

    def for_source(self, source: Source) -> Self:
        """Returns the data settings for reading the data set `source`, without any data sets listed in them.

        The system prompt and the prompt template of `source` replace the shared ones, where `source` has its own.
        """
        return self.replace(
            train=None,
            mixture=None,
            validation=[],
            test=[],
            system_prompt=source.system_prompt or self.system_prompt,
            prompt_template=source.prompt_template or self.prompt_template,
        )
