"""What the requests in progress may hold together, from a body's first byte to an answer's last."""

from ..runtime.options import MAX_LOGPROBS
from .connections import Connection
from .errors import ApiError

# A client that has lagged for this long loses what it holds when another needs it.
_STALLED_SECONDS = 5
_BODY_BYTES_A_GENERATION = 4 << 20
_SMALL_BODY_BYTES = 256 << 10
# Each takes about 400 bytes until its answer has been sent.
_LOGPROBS = 1 << 20


class Budget:
    """An amount that connections share. A holding of up to `small` is never refused."""

    def __init__(self, size: int, refusal: str, small: int = 0) -> None:
        self.size, self._refusal, self._small = size, refusal, small
        self._held: dict[Connection, int] = {}
        self._total = 0

    def take(self, connection: Connection, amount: int) -> None:
        """Stalled clients make way. If that leaves too little, this raises a 429, or a 400 for one
        that could never fit."""
        held = self._held.get(connection, 0) + amount
        if held > self.size:
            raise ApiError(400, self._refusal)
        while self._total + amount > self.size and held > self._small:
            others = (other for other in self._held if other is not connection)
            slowest = max(others, key=lambda other: other.lag, default=None)
            if slowest is None or slowest.lag < _STALLED_SECONDS:
                raise ApiError(429, self._refusal, code="rate_limit_exceeded")
            slowest.drop()
            self.release(slowest)
        self._held[connection] = held
        self._total += amount

    def release(self, connection: Connection) -> None:
        """Give back all that it holds."""
        self._total -= self._held.pop(connection, 0)


class Limits:
    """One budget for each thing that clients can make the server hold."""

    def __init__(self, connections: int, generations: int, context: int) -> None:
        retry = "Try again shortly."
        # The other connections are idle, so one can always make way for /health.
        self.requests = Budget(connections * 3 // 4, f"Too many requests are open. {retry}")
        self.generations = Budget(generations, f"The queue is full. {retry}")
        self.body_bytes = Budget(
            max(generations, 64) * _BODY_BYTES_A_GENERATION,
            f"Too many large requests are open. {retry}",
            small=_SMALL_BODY_BYTES,
        )
        self.logprobs = Budget(
            max(_LOGPROBS, context * (MAX_LOGPROBS + 1)),
            "The server holds too many logprobs. Ask for fewer choices, tokens or alternatives.",
        )

    def admit(self, connection: Connection) -> None:
        """Count a request whose body is about to be read."""
        self.requests.take(connection, 1)
        connection.busy = True
        connection.restart_clock()

    def release(self, connection: Connection) -> None:
        """Its request has ended, and the wait for the next begins."""
        for budget in (self.requests, self.generations, self.body_bytes, self.logprobs):
            budget.release(connection)
        connection.busy = connection.answering = False
        connection.restart_clock()
