"""Turns a call with a callback into an iterator."""

import atexit
import queue
import threading
from collections.abc import Callable, Generator

_running: dict[threading.Thread, threading.Event] = {}  # each worker, and what tells it that Python is exiting


def stream(
    run: Callable[[Callable[[str], bool]], object], before_waiting: Callable[[], None]
) -> Generator[str, None, None]:
    """`run` has a thread that never waits for the reader, so it holds up no one."""
    pieces: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
    exiting, closed = threading.Event(), False

    def on_text(text: str) -> bool:
        if exiting.is_set():
            raise SystemExit  # which ends a daemon thread that is still reading, and prints nothing
        if text:
            pieces.put(text)
        return not closed

    def work() -> None:
        try:
            run(on_text)
            pieces.put(None)
        except BaseException as error:
            pieces.put(error)
        finally:
            del _running[worker]

    worker = threading.Thread(target=work, name="bitmill.generate", daemon=True)
    _running[worker] = exiting
    try:
        worker.start()
        while True:
            if pieces.empty():
                before_waiting()
            if (piece := pieces.get()) is None:
                return
            if isinstance(piece, BaseException):
                raise piece
            yield piece
    finally:
        closed = True


@atexit.register
def _end_unread_answers() -> None:
    """Python has waited for all threads but its daemons by now, so no other reader is left."""
    running = _running.copy()
    for exiting in running.values():
        exiting.set()
    for worker in running:
        if worker.is_alive():
            worker.join()
