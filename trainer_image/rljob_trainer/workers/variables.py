"""Chooses the environment variables of the user's code, which gets only the secrets that it asks for."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from rljob_api import InputError, Spec
from rljob_api.base import map_texts
from rljob_api.redact import MIN_SECRET_LENGTH, secret_variables

_WITHHELD = "RLJOB_WITHHELD"  # A worker reads the names of the withheld variables from this variable.


@dataclass(frozen=True)
class Access:
    """Says which secrets one reward function, or an environment, may read, and where its packages are."""

    allowed: Collection[str] = ()  # The code's own `env` lists these variables.
    # The manifest names these variables somewhere, so they count as secrets whatever their names look like.
    secrets: Collection[str] = ()
    packages: Mapping[str, str] = field(default_factory=dict)  # These variables lead to `spec.packages`.

    def changes(self) -> dict[str, str | None]:
        """Returns the changes from this process's variables to a worker's. A value of None removes a variable."""
        withheld = (secret_variables() | os.environ.keys() & self.secrets).difference(self.allowed)
        return {**dict.fromkeys(withheld), **self.packages, _WITHHELD: " ".join(sorted(withheld))}


def named_secrets(spec: Spec) -> list[str]:
    own = (
        each.env or ()
        for each in (*spec.named_environments.values(), *(reward.python for reward in spec.rewards))
        if each
    )
    servers = (reward.judge or reward.http for reward in spec.rewards)
    return [name for names in own for name in names] + [
        each.api_key_env for each in servers if each and each.api_key_env
    ]


def require(names: Collection[str]) -> None:
    for name in names:
        if name not in os.environ:
            raise InputError(f"its env lists {name}, which is not set. Set it from a Secret, in the pod's template")


def advice_on(message: str) -> str:
    """Returns a hint to append to an error message that names a withheld variable, or else an empty string.

    Only a worker process knows which variables were withheld.
    """
    named = set(os.environ.get(_WITHHELD, "").split()) & set(re.findall(r"\w+", message))
    return f". {min(named)} is a secret, which the code gets only if its env lists it" if named else ""


def masked(value: Any, names: Collection[str]) -> Any:
    """Replaces the values of the named variables with *** in a text, or in every text within lists and dicts."""
    secrets = [secret for name in names if len(secret := os.environ.get(name, "").strip()) >= MIN_SECRET_LENGTH]
    return map_texts(lambda text: reduce(lambda rest, secret: rest.replace(secret, "***"), secrets, text), value)
