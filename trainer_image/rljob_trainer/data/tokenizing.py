"""Encodes a set's records in order, and starts worker processes once the set turns out to be large."""

import gc
import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, groupby, islice

import pyarrow

from rljob_api.inputs import Pretrained
from rljob_trainer.base.actors import ProcessActor
from rljob_trainer.base.cpus import own_cpus
from rljob_trainer.data.columns import Record
from rljob_trainer.data.encoders import Encoded, Encoder
from rljob_trainer.data.notes import Notes
from rljob_trainer.data.writer import Writer
from rljob_trainer.text.renderer import Renderer

UNIT = "unit"  # Rows that count as one in a held-out set have the same value in the UNIT column.
SCHEMA = pyarrow.schema(
    {
        "sequences": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "spans": pyarrow.list_(pyarrow.list_(pyarrow.list_(pyarrow.int32()))),
        "row": pyarrow.large_string(),  # A Row is stored as JSON, because its columns may differ from row to row.
        "tokens_hash": pyarrow.binary(8),
        UNIT: pyarrow.binary(8),
    }
)
CHUNK_ROWS = 512
# One core encodes about CHUNKS_BEFORE_WORKERS chunks in the time that the worker processes take to start.
CHUNKS_BEFORE_WORKERS = 32
MAX_WORKERS = 8


@dataclass(frozen=True)
class Chunk:
    """A Chunk holds consecutive rows of a tokenized data set."""

    table: pyarrow.RecordBatch
    notes: Notes
    longest: int  # `longest` is the number of tokens in the longest sequence.
    # `identity` holds the rows' tokens and answers, as the bytes that the run folder's checksum is taken over.
    identity: bytes
    columns: bytes  # `columns` holds the rows' columns as bytes, for the rows whose columns the user's code reads.
    present: list[str]  # `present` lists every column that occurs in at least one row.
    used: set[str]  # `used` names the columns that the encoder has read.


class ChunkEncoder:
    """Encodes chunks of records, in this process or in a worker process."""

    def __init__(self, encoder: Encoder, renderer: Renderer) -> None:
        self._encoder = encoder
        self._renderer = renderer

    @classmethod
    def in_worker(cls, encoder: Encoder, model: Pretrained, max_image_pixels: int | None) -> "ChunkEncoder":
        chunk_encoder = cls(encoder, Renderer(model, max_image_pixels))
        gc.freeze()  # Freezing keeps the garbage collector from scanning all of transformers' objects again and again.
        return chunk_encoder

    def encode(self, records: list[Record]) -> Chunk:
        notes = Notes()
        items = list(self._encoder.encode(records, Writer(self._renderer, notes)))
        tokens = [repr(list(chain(*item.sequences, *item.spans))) for item in items]
        table = {
            "sequences": [item.sequences for item in items],
            "spans": [item.spans for item in items],
            "row": [item.row and json.dumps(vars(item.row), default=str) for item in items],
            "tokens_hash": [_digest(_task_of(item)) for item in items],
            UNIT: list(_units(items)),
        }
        answers = [item.row.answer if item.row else "" for item in items]
        columns = [item.row.columns for item in items if item.row and item.columns_matter]
        return Chunk(
            table=pyarrow.RecordBatch.from_pydict(table, SCHEMA),
            notes=notes,
            longest=max((len(ids) for item in items for ids in item.sequences), default=0),
            identity="".join(f"{text} {answer}" for text, answer in zip(tokens, answers, strict=True)).encode(),
            columns="".join(json.dumps(values, default=str, sort_keys=True) for values in columns).encode(),
            present=list(dict.fromkeys(name for record in records for name in record.values)),
            used={name for record in records for name in record.used},
        )


def _task_of(item: Encoded) -> str:
    """Returns a key that is equal for a training row and a validation row that pose the same task."""
    columns = item.row.columns if item.row and item.columns_set_task else None
    return json.dumps([item.sequences[: len(item.spans) or None], columns], default=str, sort_keys=True)


def _units(items: list[Encoded]) -> Iterator[bytes]:
    """Yields a digest of each encoded row's source record. Rows from one record are adjacent, and share a digest."""
    for _, group in groupby(items, lambda item: item.source or id(item)):
        contents = list(map(_content_of, group))
        yield from [_digest("".join(sorted(contents)))] * len(contents)


def _content_of(item: Encoded) -> str:
    """Returns a key that is equal for copies of a row.

    Other columns, such as an index, tell rows apart only if an environment reads them.
    """
    if not item.row:
        return repr(item.sequences)
    columns = item.row.columns if item.columns_set_task else None
    return json.dumps([item.sequences[-1], item.row.gold, columns], default=str, sort_keys=True)


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def encode_all(records: Iterable[Record], encoder: Encoder, renderer: Renderer) -> Iterator[Chunk]:
    remaining = iter(records)
    batches = iter(lambda: list(islice(remaining, CHUNK_ROWS)), [])
    yield from map(ChunkEncoder(encoder, renderer).encode, islice(batches, CHUNKS_BEFORE_WORKERS))
    if following := next(batches, None):
        yield from _on_workers(chain([following], batches), encoder, renderer)


def _on_workers(batches: Iterator[list[Record]], encoder: Encoder, renderer: Renderer) -> Iterator[Chunk]:
    """Encodes batches on worker processes. Only a few are under way at a time, so memory does not grow with the set."""
    with ExitStack() as exits:
        count = min(MAX_WORKERS, own_cpus())
        workers = [exits.enter_context(closing(_start_worker(encoder, renderer))) for _ in range(count)]
        for worker in workers:
            worker.ready.result()
        under_way: deque[Future[Chunk]] = deque()
        for batch, worker in zip(batches, cycle(workers)):
            under_way.append(worker.call(ChunkEncoder.encode, batch))
            if len(under_way) > 2 * len(workers):
                yield under_way.popleft().result()
        yield from (future.result() for future in under_way)


def _start_worker(encoder: Encoder, renderer: Renderer) -> ProcessActor[ChunkEncoder]:
    model = renderer.model
    factory = partial(ChunkEncoder.in_worker, encoder, model, renderer.max_image_pixels)
    variables = {"TOKENIZERS_PARALLELISM": "false"}
    return ProcessActor(factory, "A tokenizing process", hide_torch=not model.trust_remote_code, variables=variables)
