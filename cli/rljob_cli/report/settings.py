"""Finds the settings in which runs differ."""

import json
from collections.abc import Iterator, Sequence

from rljob_api import Spec


def differences(specs: Sequence[Spec]) -> dict[str, list[str]]:
    """Returns each setting that is not the same in all specs, with its value in each spec."""
    flat = [dict(_leaves(spec.to_json(), "")) for spec in specs]
    paths = sorted({path for own in flat for path in own})
    values = {path: [own.get(path, "not set") for own in flat] for path in paths}
    return {path: own for path, own in values.items() if len(set(own)) > 1}


def _leaves(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    elif value not in ({}, []) or path.startswith("rewards"):  # An empty object names the kind of a reward.
        yield path, json.dumps(value, ensure_ascii=False)
