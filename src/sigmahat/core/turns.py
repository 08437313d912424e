"""Threads take turns at running networks.

torch's switches, its random generator and Python's warning filters belong to the whole process.
Calls that overlapped would compute under each other's settings and restore them out of order.
One call already uses every core.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Turn:
    def __init__(self) -> None:
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()
        self._holder: int | None = None
        self.is_lent = False

    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    def take(self) -> None:
        with self._next_in_line:  # or a thread that has just let go could jump the queue
            self._lock.acquire()
            self._holder = threading.get_ident()

    def let_go(self) -> None:
        if self.is_mine():  # not if Ctrl-C came while it waited
            self._holder = None
            self._lock.release()


_turn = _Turn()


@contextmanager
def own_turn() -> Iterator[None]:
    """Wait until no other thread is in such a block. Blocks may nest."""
    if _turn.is_mine():
        yield
        return
    try:
        _turn.take()
        yield
    finally:
        _turn.let_go()


@contextmanager
def turn_lent() -> Iterator[None]:
    """Let others in, part-way through long work. A borrower never lends, so that it has put
    everything back by the time that the lender goes on."""
    if _turn.is_lent or not _turn.is_mine():
        yield
        return
    try:
        _turn.is_lent = True
        _turn.let_go()
        yield
    finally:
        try:
            _turn.take()
        finally:
            _turn.is_lent = False


def _forget_other_threads() -> None:
    global _turn
    was_mine, _turn = _turn.is_mine(), _Turn()
    if was_mine:
        _turn.take()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
