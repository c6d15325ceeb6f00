"""Work that goes on beside training. Every rank starts it together, and its threads may talk to each other."""

import os
import threading
from collections.abc import Callable

from .._processes import BACKGROUND, host_group, several


class Background(threading.Thread):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name=BACKGROUND)
        self.failure: Exception | None = None
        if several():
            host_group(BACKGROUND)  # ranks must make their groups in one order, so the main thread does it
        self.start()

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            self.failure = error


def wait_for_background() -> None:
    """Before each fork: a loader worker would keep the snapshot in memory for good, and inherit the thread's locks."""
    for thread in threading.enumerate():
        if isinstance(thread, Background) and thread is not threading.current_thread():
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=wait_for_background)
