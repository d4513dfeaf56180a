"""Merging a user's partial pod template into ours."""

from typing import Any

_KEYS = {
    "containers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
_REPLACED = ("command", "args")
_ONE_SOURCE = ("env", "volumes")  # an entry has one source of its value, so a new entry replaces the old


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Objects merge by key and named entries by name; other lists are joined."""
    if isinstance(base, dict) and isinstance(patch, dict):
        if field.endswith("Probe") and patch.keys() & {"exec", "tcpSocket", "grpc"}:
            return patch
        return base | {key: merge(base.get(key), value, key) for key, value in patch.items()}
    if not (isinstance(base, list) and isinstance(patch, list)) or field in _REPLACED:
        return patch
    key = _KEYS.get(field)
    merged = list(base)
    for entry in patch:  # one of the two lists is always ours, and short
        same = [at for at, old in enumerate(base) if key and _name(old, key) == _name(entry, key) is not None]
        if same:
            merged[same[0]] = entry if field in _ONE_SOURCE else merge(base[same[0]], entry)
        elif entry not in base:
            merged.append(entry)
    return merged


def _name(entry: object, key: str) -> object:
    return entry.get(key) if isinstance(entry, dict) else None
