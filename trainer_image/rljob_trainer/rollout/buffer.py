"""Which groups a step trains on, and how they are kept in a checkpoint."""

from collections.abc import Collection, Iterable
from dataclasses import asdict
from typing import Any

from rljob_trainer.stats import Stats
from rljob_trainer.types import Completion, Group


def select(
    ready: Iterable[Group], in_flight: Collection[int], version: int, size: int, max_staleness: int
) -> list[Group] | None:
    """The groups to train weights `version` on, or None to wait. `in_flight` has the versions of unfinished groups.

    Oldest first, and only if every group left behind can still be trained on in time. So nothing is ever
    dropped for its age: a step waits for a slow group when, and only when, it is that group's last chance.
    """
    queue = sorted(ready, key=lambda group: (group.version, group.ticket))
    if len(queue) < size:
        return None
    left = sorted([*in_flight, *(group.version for group in queue[size:])])
    in_time = all(version + 1 + place // size - born <= max_staleness for place, born in enumerate(left))
    return queue[:size] if in_time or not in_flight else None


def group_to_json(group: Group) -> dict[str, Any]:
    return vars(group) | {"completions": [asdict(each) for each in group.completions], "stats": group.stats.to_json()}


def group_from_json(data: dict[str, Any]) -> Group:
    completions = [Completion(**each) for each in data["completions"]]
    fields: dict[str, Any] = {"completions": completions, "stats": Stats.from_json(data.get("stats", {}))}
    return Group(**data | fields)
