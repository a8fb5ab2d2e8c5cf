"""`Stream`: a generator of chunks that `async for` can read too."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .results import Chunk


class Stream(Generator[Chunk, None, None]):
    """`abort` ends the generation, and is safe while another thread waits for a chunk."""

    def __init__(self, chunks: Generator[Chunk, None, None], abort: Callable[[], None]) -> None:
        self._chunks, self._abort = chunks, abort

    def send(self, value: None) -> Chunk:
        return self._chunks.send(value)

    def throw(self, *error: Any) -> Chunk:
        return self._chunks.throw(*error)

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        # One thread for all its rounds, since each thread has an OpenMP team of its own.
        reader, loop = ThreadPoolExecutor(1), asyncio.get_running_loop()
        try:
            while chunk := await loop.run_in_executor(reader, next, self._chunks, None):
                yield chunk
        finally:
            self._abort()
            reader.submit(self._chunks.close)
            reader.shutdown(wait=False)
