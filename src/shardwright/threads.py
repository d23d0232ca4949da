"""Running a function in a daemon thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_background[T](function: Callable[[], T], name: str | None = None) -> Future[T]:
    """Call `function` in a daemon thread named `name`, and return a future for its result.

    An executor would join its thread at exit, and hang if `function` waits for a dead peer.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name=name, daemon=True).start()
    return future
