"""Lets one rank's thread put a question to the others', and read all their answers at once.

One call is open at a time. Each thread sees the board's counter change within a tick, and appends its answer to a key
that only this call has.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Collection
from typing import Any

from safe_modules._runtime.board import Board
from safe_modules._runtime.events import Reporter
from safe_modules.fixes.watch._findings import Finding, announce, end_process

_ABANDONED_SECONDS = 30
"""A call that is open for longer has lost its caller."""


class RollCall:
    def __init__(self, board: Board, size: int, pause: Callable[[float], bool]) -> None:
        """`pause` sleeps, and returns true if the thread is to stop."""
        self.board, self.size, self._pause = board, size, pause
        self.tick = 1.0
        self.answerers: dict[str, Callable[[Any], Any]] = {"end": end_process}
        """By topic. Each is given the question."""

        self._heard, self._heard_at = "", 0.0

    def listen(self) -> None:
        call = self.board.read("call") if self.board.has_news() else None
        if call and call["id"] != self._heard:
            self._heard, self._heard_at = call["id"], time.monotonic()
            if call["topic"] in self.answerers and (call["among"] is None or self.board.rank in call["among"]):
                self.board.append(f"answers/{call['id']}", self.answerers[call["topic"]](call["question"]))

    def ask(
        self, topic: str, question: Any = None, among: list[int] | None = None, gone: Collection[int] = ()
    ) -> dict[int, Any] | None:
        """The answers by rank, as far as they come in time. `None` if another call is open, or the thread must stop."""
        call = {"id": uuid.uuid4().hex[:12], "topic": topic, "question": question, "among": among}
        if not self.board.claim("call", call, self._is_over):
            return None
        self.board.ring()
        awaited = set(range(self.size) if among is None else among).difference(gone)
        deadline, key = time.monotonic() + max(4 * self.tick, 1.5), f"answers/{call['id']}"
        self._heard = call["id"]
        own = (
            {self.board.rank: self.answerers[topic](question)} if self.board.rank in awaited and topic != "end" else {}
        )
        answers = own
        while not awaited <= answers.keys() and time.monotonic() < deadline:
            if self._pause(self.tick / 2):
                self.board.post("call", {})
                return None
            answers = self.board.read_all(key) | own
        self.board.post("call", {})
        self.board.delete(key)
        return answers

    def _is_over(self, call: dict[str, Any]) -> bool:
        return not call or (call["id"] == self._heard and time.monotonic() - self._heard_at > _ABANDONED_SECONDS)

    def say(self, watcher: Reporter, finding: Finding) -> None:
        """To end the job it tells the other ranks too, since only some launchers end them when one has exited."""
        if (cause := announce(watcher, finding)) is not None:
            try:
                for _ in range(8):
                    if self.ask("end", cause) is not None or self._pause(self.tick):
                        break
            finally:
                end_process(cause)
