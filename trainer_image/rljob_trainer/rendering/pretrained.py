"""Finding a pretrained model: its files, its configuration, and why it cannot be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from transformers import AutoConfig

from rljob_api.errors import InputError, JobError, causes_of
from rljob_api.inputs import Pretrained
from rljob_trainer.rendering import hub
from rljob_trainer.runs.disk import out_of_space


def download(model: Pretrained, *, weights: bool = False) -> None:
    """So that other processes find it in the cache. Only a refusal that would be repeated is an InputError."""
    with loading(model, weights=weights):
        pass


@contextmanager
def loading(model: Pretrained, *, weights: bool = False) -> Iterator[dict[str, Any]]:
    """Yields the options for from_pretrained. A fault that another attempt would repeat becomes an InputError."""
    unlisted = _fill_cache(model, weights)
    try:
        yield {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    except (OSError, ValueError, InputError) as error:
        if "trust_remote_code" in str(error):  # a plain ValueError, with nothing else to tell it by
            raise InputError(f"model {model.name} has its own code. Set model.trustRemoteCode to run it.") from None
        if unlisted and not hub.is_refusal(unlisted):  # whatever seems to be wrong may be a file that did not come
            raise JobError(_cannot_load(model, unlisted)) from None
        if isinstance(error, InputError):
            raise
        from_hub = any(isinstance(cause, HfHubHTTPError | LocalEntryNotFoundError) for cause in causes_of(error))
        may_pass = getattr(error, "errno", None) or (from_hub and not hub.is_refusal(error))
        raise (JobError if may_pass else InputError)(_cannot_load(model, error)) from None


def load_config(model: Pretrained) -> Any:
    with loading(model) as options:
        return AutoConfig.from_pretrained(model.name, **options)


def max_length_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20


def _fill_cache(model: Pretrained, weights: bool) -> Exception | None:
    if Path(model.name).is_dir():
        return None
    if model.name.startswith(("/", ".")):
        raise InputError(f"model {model.name}: no such folder.")
    try:
        return hub.fill_cache(model.name, model.revision, weights)
    except Exception as error:
        kind = InputError if hub.is_refusal(error) else JobError
        raise out_of_space(error, Path(constants.HF_HUB_CACHE)) or kind(_cannot_load(model, error)) from None


def _cannot_load(model: Pretrained, error: Exception) -> str:
    return f"model {model.name} cannot be loaded: {' '.join(str(error).split()):.600}"
