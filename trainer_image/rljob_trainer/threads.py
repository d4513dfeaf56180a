"""Where tensor work runs, when it is not the main thread that asks for it.

Every thread that calls torch gets a team of OpenMP threads, which lives as long as it does. Once the teams outnumber
the cores, all of them sleep between operations instead of spinning, and a step on a CPU takes a third longer.
So work goes to the main thread if that is waiting for it anyway, or to a thread that ends with the work.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Errands(Executor):
    """Has no thread of its own: whoever calls `run_one` does the work."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def errand() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        self._queue.put(errand)
        return future

    def run_one(self, patience: float) -> None:
        with suppress(Empty):
            self._queue.get(timeout=patience)()


def in_passing_thread(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    thread = ThreadPoolExecutor(1)
    future = thread.submit(work, *args, **kwargs)
    thread.shutdown(wait=False)
    return future
