"""Makes requests wait for room in a context that an engine's slots share. If they overflowed it, all would fail."""

import asyncio


class Room:
    """So many tokens, handed out in the order in which they are asked for. It belongs to the event loop."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = size
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, tokens: int) -> None:
        assert tokens <= self.size
        async with self._line:
            while self._free < tokens:
                self._freed.clear()
                await self._freed.wait()
            self._free -= tokens

    def give_back(self, tokens: int) -> None:
        self._free += tokens
        self._freed.set()
