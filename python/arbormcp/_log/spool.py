"""Output written from its own thread, so that a stopped reader holds nobody up."""

import threading
from collections.abc import Callable

MAX_QUEUED_BYTES = 8 * 1024 * 1024


class Spool:
    """What does not fit is dropped. When writing resumes, `notice` words the count."""

    def __init__(
        self, write: Callable[[list[bytes]], None], notice: Callable[[int], bytes]
    ) -> None:
        self._write = write
        self._notice = notice
        self.start()

    def start(self) -> None:
        """Also for a forked child, which inherits no thread and no usable lock."""
        self._changed = threading.Condition()
        self._queue: list[bytes] = []
        self._unwritten = 0  # bytes, counting the batch that is being written
        self._dropped = 0
        self._retired = False
        self.stuck = False  # a wait ran out, and nothing has been written since
        threading.Thread(target=self._pump, name="arbormcp-log", daemon=True).start()

    def put(self, data: bytes) -> None:
        """Queue `data`, or drop it if the queue is full. Never waits for output."""
        with self._changed:
            if self._unwritten and self._unwritten + len(data) > MAX_QUEUED_BYTES:
                self._dropped += 1
            else:
                self._enqueue(data)

    def drain(self, timeout: float) -> None:
        """An output that has already outlasted one wait gets no second."""
        with self._changed:
            if not self.stuck:
                is_empty = self._changed.wait_for(lambda: not self._unwritten, timeout)
                self.stuck = not is_empty

    def retire(self) -> None:
        """End the thread, once it has written what is queued."""
        with self._changed:
            self._retired = True
            self._changed.notify_all()

    def _enqueue(self, data: bytes) -> None:
        self._queue.append(data)
        self._unwritten += len(data)
        self._changed.notify_all()

    def _pump(self) -> None:
        for batch in iter(self._take, []):
            try:
                self._write(batch)
                lost = 0
            except OSError:  # a full disk or a closed pipe
                lost = len(batch)
            with self._changed:
                self._unwritten -= sum(map(len, batch))
                self._dropped += lost
                self.stuck = False
                if self._dropped and not lost:
                    count, self._dropped = self._dropped, 0
                    self._enqueue(self._notice(count))
                self._changed.notify_all()

    def _take(self) -> list[bytes]:
        """Wait for a batch. An empty one means that the spool is retired."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._retired)
            batch, self._queue = self._queue, []
            return batch
