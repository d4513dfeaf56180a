"""The environment of a job with many turns."""

from typing import Annotated

from pydantic import Field

from rljob_api.base import Count, FreeForm, Model, ObjectName, PythonName, Rule, VariableName, exactly_one

ENVIRONMENT = "environment"  # the name of its term of the reward, and of its pods' role
KINDS = ("tools", "factory", "gym", "agent", "open_env")
TOKENS_TO_READ = 4096  # that an episode has for its prompt and observations, without maxTokens


class Environment(Model):
    """What the policy acts in, over many turns. Python names are module:name."""

    tools: list[PythonName] | None = Field(None, min_length=1, max_length=64)
    """Functions that the model may call, with type hints and a Google-style docstring."""
    factory: PythonName | None = None
    """TRL's environment_factory: reset(**row), public methods as tools, and an optional get_reward()."""
    gym: PythonName | None = None
    """A class with reset(**row) and step(reply), which returns an observation, a reward and whether it is done."""
    agent: PythonName | None = None
    """A function of base_url, api_key and the row, which calls that OpenAI-compatible API and returns a reward."""
    open_env: Annotated[str, Field(pattern=r"^wss?://[^/ ]", max_length=2048)] | None = None
    """The ws:// address of an OpenEnv server."""
    config_map: ObjectName | None = None
    """A ConfigMap whose keys are Python files. Unset, modules come from the image."""
    env: list[VariableName] | None = Field(None, max_length=64)
    """The variables with secrets that the code may read. It gets no other variable that looks like a secret."""
    max_turns: int = Field(8, ge=1, le=4096)
    """Replies of the model in an episode. grpo.maxNewTokens is for one of them."""
    max_tokens: Count | None = None
    """Tokens of a conversation, with its prompt and observations. By default 4096 more than maxTurns replies take."""
    timeout_seconds: float = Field(600, gt=0, le=86400)
    """An episode fails when the environment has taken this long. Waiting for the model does not count."""
    concurrency: int = Field(256, ge=1, le=4096)
    """Episodes in flight."""
    replicas: int = Field(0, ge=0, le=1000)
    """Pods for the code, which have no GPU, no volume and no token. At 0 it runs in the first trainer pod."""
    template: FreeForm | None = None
    """A partial pod template, merged into those pods. The container is named environment."""

    rules = (
        exactly_one(*KINDS),
        Rule(
            "template is for the environment's own pods, so it needs replicas above 0",
            "!has(self.template) || self.replicas > 0",
            lambda self: self.template is None or self.replicas,
        ),
    )

    @property
    def gpus(self) -> int:
        return 0

    @property
    def gives_reward(self) -> bool:
        """Whether it may. Plain tools never do."""
        return not self.tools
