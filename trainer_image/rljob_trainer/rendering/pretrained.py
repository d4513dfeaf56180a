"""Finding a pretrained model: its configuration, and why it cannot be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from transformers import AutoConfig

from rljob_api.errors import InputError, JobError, causes_of
from rljob_api.inputs import Pretrained

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


@contextmanager
def loading(model: Pretrained) -> Iterator[dict[str, Any]]:
    """Yields the options for from_pretrained. A fault that another attempt would repeat becomes an InputError."""
    if model.name.startswith(("/", ".")) and not Path(model.name).is_dir():
        raise InputError(f"model {model.name}: no such folder.")
    try:
        yield {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:  # a plain ValueError, with nothing else to tell it by
            raise InputError(f"model {model.name} has its own code. Set model.trustRemoteCode to run it.") from None
        kind = JobError if _may_pass(error) else InputError
        raise kind(f"model {model.name} cannot be loaded: {cause:.600}") from None


def load_config(model: Pretrained) -> Any:
    with loading(model) as options:
        return AutoConfig.from_pretrained(model.name, **options)


def max_length_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20


def _may_pass(error: Exception) -> bool:
    """transformers wraps the Hub's own errors. The Hub's answer decides, if there was one."""
    causes = causes_of(error)
    for cause in causes:
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            return status in _PASSING or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return any(isinstance(cause, LocalEntryNotFoundError) for cause in causes) or bool(getattr(error, "errno", None))
