"""This module defines spec.environment, for jobs whose episodes have many turns."""

from typing import Annotated

from pydantic import Field

from rljob_api.base import (
    Count,
    FreeForm,
    Label,
    Line,
    Model,
    ObjectName,
    PythonName,
    Requirement,
    Rule,
    Url,
    VariableName,
    exactly_one,
)

ENVIRONMENT = "environment"  # The environment's reward term and the role of the environment's pods both have this name.
KINDS = ("tools", "factory", "gym", "agent", "open_env", "harbor", "mcp", "verifiers")
TOKENS_TO_READ = 4096  # Without maxTokens, an episode has this many tokens for its prompt and observations.


class Environment(Model):
    """The environment is the code that the model interacts with over several turns.

    Set exactly one of tools, factory, gym, agent, openEnv, harbor, mcp and verifiers.

    Python objects are named as module:name.
    """

    tools: list[PythonName] | None = Field(None, min_length=1, max_length=64)
    """The model may call these Python functions. Each needs type hints and a Google-style docstring."""
    factory: PythonName | None = None
    """This names a class like TRL's environment_factory, with reset(**row) and an optional get_reward().

    Its public methods are the tools.
    """
    gym: PythonName | None = None
    """This names a class with reset(**row) and step(reply). step returns an observation, a reward and whether the
    episode is done.
    """
    agent: PythonName | None = None
    """This names a function that takes base_url, api_key and the row.

    It calls the model through that API, which speaks OpenAI's and Anthropic's formats, and returns a reward.
    """
    open_env: Annotated[str, Field(pattern=r"^wss?://[^/ ]", max_length=2048)] | None = None
    """This is the ws:// address of an OpenEnv server."""
    harbor: Line | None = None
    """This is a folder of Harbor tasks, or its s3://, gs:// or hf:// address. The model gets a shell in a sandbox."""
    mcp: list[Url] | None = Field(None, min_length=1, max_length=16)
    """The model may call the tools of the MCP servers at these addresses."""
    verifiers: Line | None = None
    """This is the name of an installed environment of the verifiers package."""
    kwargs: FreeForm | None = None
    """These settings are passed to the taskset of the verifiers environment."""
    config_map: ObjectName | None = None
    """The keys of this ConfigMap are the environment's Python files. If it is unset, modules come from the image."""
    env: list[VariableName] | None = Field(None, max_length=64)
    """The code may read the secrets in these environment variables.

    Other variables that look like secrets are hidden from it.
    """
    max_turns: int = Field(8, ge=1, le=4096)
    """An episode has at most this many replies of the model. grpo.maxNewTokens limits each reply."""
    max_tokens: Count | None = None
    """A conversation has at most this many tokens, including its prompt and observations.

    The default is room for maxTurns replies, plus 4096.
    """
    timeout_seconds: float = Field(600, gt=0, le=86400)
    """An episode fails once the environment has taken this long. Time spent waiting for the model does not count."""
    concurrency: int = Field(256, ge=1, le=4096)
    """At most this many episodes run at the same time."""
    replicas: int = Field(0, ge=0, le=1000)
    """The code runs in this many pods of its own, which have no GPU, no volume and no access token of the job.

    At 0, the code runs in the first trainer pod.
    """
    template: FreeForm | None = None
    """This partial pod template is merged into the environment's pods. The container is named environment."""

    rules = (
        exactly_one(*KINDS),
        Rule(
            "template is for the environment's own pods, so it needs replicas above 0",
            "!has(self.template) || self.replicas > 0",
            lambda self: self.template is None or self.replicas,
        ),
        Rule(
            "kwargs is only for verifiers",
            "!has(self.kwargs) || has(self.verifiers)",
            lambda self: self.kwargs is None or self.verifiers,
        ),
        Rule(
            "harbor takes no replicas, because its code already runs in sandbox pods",
            "!has(self.harbor) || self.replicas == 0",
            lambda self: not (self.harbor and self.replicas),
        ),
    )

    @property
    def gpus(self) -> int:
        return 0

    @property
    def gives_reward(self) -> bool:
        """Returns whether the environment may give a reward. Plain tools never do."""
        return not self.tools and not self.mcp

    def most_tokens(self, prompt_tokens: int, new_tokens: int) -> int:
        """Returns the maximum number of tokens in a conversation, given the limits on a prompt and on a reply."""
        return self.max_tokens or TOKENS_TO_READ + prompt_tokens + self.max_turns * new_tokens


class NamedEnvironment(Environment):
    """This is one of a job's several environments. Set exactly one of its kinds, as in environment."""

    name: Label
    """Messages refer to the environment by this name."""
    datasets: list[Label] = Field(min_length=1, max_length=24)
    """The rows of these training, validation and test sets are played in this environment."""


def gives_reward_in_cel(environment: str) -> str:
    return f"!has({environment}.tools) && !has({environment}.mcp)"


class Hosted(Model):
    """Holds all that the environment pods are told of their job."""

    environments: dict[str, NamedEnvironment | Environment]
    packages: list[Requirement] | None = None
    has_sandbox: bool = False
