"""Chooses the groups that a step trains on, and stores the waiting groups in a checkpoint."""

import base64
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

from rljob_api.base import Json
from rljob_trainer.base.images import Image
from rljob_trainer.base.stats import Stats
from rljob_trainer.base.types import Group
from rljob_trainer.run.stored_samples import sample_from_json, sample_to_json

# Checkpoints store a prompt index under the name "ticket".


@dataclass(frozen=True)
class BufferState:
    """Records how far the rollouts have come through the data.

    Each prompt index below `next_index` was trained on or dropped, or is ready or unfinished.
    """

    next_index: int = 0
    unfinished: list[int] = field(default_factory=list)  # The prompts with these indices must be sampled again.
    ready: list[Group] = field(default_factory=list)

    def without_groups(self) -> "BufferState":
        """Returns a compact copy of the buffer's state, in which the ready groups count as unfinished."""
        return BufferState(self.next_index, sorted([*self.unfinished, *(group.prompt_index for group in self.ready)]))

    def to_json(self) -> Json:
        ready = list(map(group_to_json, self.ready))
        return {"next_ticket": self.next_index, "unfinished": self.unfinished, "ready": ready}

    @classmethod
    def from_json(cls, data: Json) -> "BufferState":
        return cls(data["next_ticket"], data["unfinished"], list(map(group_from_json, data["ready"])))


def select(
    ready: Iterable[Group], in_flight: Collection[int], version: int, size: int, max_staleness: int
) -> list[Group] | None:
    """Returns the groups to train weights `version` on, or None to wait.

    `in_flight` holds the versions of the unfinished groups. The oldest groups are chosen first, and only if every
    remaining group can still be trained on in time. So no group is ever dropped for its age: a step waits for a slow
    group only when the step is that group's last chance.
    """
    queue = sorted(ready, key=lambda group: (group.version, group.prompt_index))
    if len(queue) < size:
        return None
    left = sorted([*in_flight, *(group.version for group in queue[size:])])
    in_time = all(version + 1 + position // size - born <= max_staleness for position, born in enumerate(left))
    return queue[:size] if in_time or not in_flight else None


def group_to_json(group: Group) -> Json:
    images = {image.name: image for sample in group.samples for image in sample.images}
    files = {name: base64.b64encode(image.read()).decode() for name, image in images.items()}
    optional = {"images": files, "screen": group.screen, "is_screened_out": group.is_screened_out}
    return {key: value for key, value in optional.items() if value} | {
        "ticket": group.prompt_index,
        "version": group.version,
        "samples": list(map(sample_to_json, group.samples)),
        "sample_counts": list(map(len, group.episodes)),
        "transcripts": group.transcripts,
        "rewards": group.rewards,
        "truncated": group.truncated,
        "stats": group.stats.to_json(),
    }


def group_from_json(data: Json) -> Group:
    images = [Image(name, base64.b64decode(file)) for name, file in data.get("images", {}).items()]
    samples = (sample_from_json(each).with_images(images) for each in data["samples"])
    counts = data.get("sample_counts") or [1] * len(data["rewards"])
    return Group(
        prompt_index=data["ticket"],
        version=data["version"],
        episodes=[list(islice(samples, count)) for count in counts],
        rewards=data["rewards"],
        truncated=data["truncated"],
        stats=Stats.from_json(data.get("stats", {})),
        transcripts=data.get("transcripts", []),
        screen=data.get("screen", ()),
        is_screened_out=data.get("is_screened_out", False),
    )
