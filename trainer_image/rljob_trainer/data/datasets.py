"""Reading, tokenizing and checking all of a job's data, before any model loads."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from rljob_api import InputError, Spec
from rljob_api.inputs import Source
from rljob_trainer.data.order import Store
from rljob_trainer.data.rows import read_cells, to_preferences, to_row
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.types import Pair, Prompt

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Datasets(Generic[T]):
    train: Store[T]
    validation: dict[str, Store[T]]
    checksum: int  # of the training rows, so that a resume notices other data
    longest: int  # the most tokens in a row of any set
    notes: list[str]  # what the user should know: rows skipped, cut or leaked


def load_prompts(spec: Spec, renderer: Renderer) -> Datasets[Prompt]:
    assert spec.grpo
    limit = spec.data.max_prompt_tokens
    answer_tokens = spec.grpo.max_new_tokens
    room = renderer.max_length - answer_tokens
    if room < (limit or 1):
        raise InputError(
            f"data.maxPromptTokens ({limit or 'unset'}) and grpo.maxNewTokens ({answer_tokens}) do not fit in the"
            f" {renderer.max_length} tokens of {spec.model.name}. Lower them."
        )
    needs_answer = any(reward.needs_answer for reward in spec.rewards)

    def read(source: Source, counts: Counter[str]) -> Iterator[Prompt]:
        for rows in _batches(
            to_row(each, spec.data, needs_answer=needs_answer) for each in read_cells(source, spec.data)
        ):
            texts = [renderer.render(row.prompt, row.where, for_reply=True) for row in rows]
            for row, ids in zip(rows, renderer.encode(texts), strict=True):
                if limit and len(ids) > limit:
                    counts[f"prompts were skipped, being over data.maxPromptTokens ({limit})"] += 1
                elif len(ids) > room:
                    raise InputError(
                        f"{row.where}: the prompt's {len(ids)} tokens and grpo.maxNewTokens ({answer_tokens}) exceed"
                        f" the model's {renderer.max_length}. Set data.maxPromptTokens to skip such rows."
                    )
                else:
                    yield Prompt(row, ids)

    return _load(spec, read, lambda prompt: prompt.ids)


def load_pairs(spec: Spec, renderer: Renderer) -> Datasets[Pair]:
    assert spec.reward_model
    limit = min(spec.reward_model.max_tokens, renderer.max_length)
    prompt_limit = spec.data.max_prompt_tokens

    def read(source: Source, counts: Counter[str]) -> Iterator[Pair]:
        for rows in _batches(row for each in read_cells(source, spec.data) for row in to_preferences(each, spec.data)):
            chosen = renderer.encode([renderer.render(row.prompt + row.chosen, row.where) for row in rows])
            rejected = renderer.encode([renderer.render(row.prompt + row.rejected, row.where) for row in rows])
            for row, a, b in zip(rows, chosen, rejected, strict=True):
                if prompt_limit and len(renderer.encode([renderer.render(row.prompt, row.where)])[0]) > prompt_limit:
                    counts[f"pairs were skipped, being over data.maxPromptTokens ({prompt_limit})"] += 1
                elif a[:limit] == b[:limit]:
                    counts[f"pairs were skipped, their sides being equal within {limit} tokens"] += 1
                else:
                    if max(len(a), len(b)) > limit:
                        counts[f"pairs were cut at {limit} tokens"] += 1
                    yield Pair(a[:limit], b[:limit])

    return _load(spec, read, lambda pair: pair.chosen + pair.rejected)


def _load(
    spec: Spec, read: Callable[[Source, Counter[str]], Iterator[T]], tokens: Callable[[T], list[int]]
) -> Datasets[T]:
    notes: list[str] = []

    def store(name: str, source: Source) -> Store[T]:
        counts: Counter[str] = Counter()
        items = Store(read(source, counts))
        found = [f"{name}: {count} {what}." for what, count in counts.items()]
        if not items:
            raise InputError(" ".join([f"{name} has no usable rows.", *found]))
        notes.extend(found)
        log.info("%s: %d rows", name, len(items))
        return items

    train = store("data.train", spec.data.train)
    validation = {source.name: store(f"validation set {source.name}", source) for source in spec.data.validation}
    seen = set()
    checksum = 0
    longest = 0
    for item in train:
        ids = tokens(item)
        key = repr(ids)
        longest = max(longest, len(ids))
        seen.add(hash(key))
        checksum = zlib.crc32(f"{key} {item.row.answer if isinstance(item, Prompt) else ''}".encode(), checksum)
    for name, items in validation.items():
        leaked = 0
        for ids in map(tokens, items):
            leaked = leaked + (hash(repr(ids)) in seen)
            longest = max(longest, len(ids))
        if leaked:
            notes.append(
                f"validation set {name}: {leaked} of {len(items)} rows also occur in the training set,"
                " so its metrics will overstate what was learned."
            )
    for note in notes:
        log.warning(note)
    return Datasets(train, validation, checksum, longest, notes)


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, 256)), [])
