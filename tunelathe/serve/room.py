"""Makes requests wait for room in a context that an engine's slots share. If they overflowed it, all would fail."""

import asyncio

_NOTICING_SECONDS = 1.5
"""Within this time, llama-server has noticed that a request was given up."""


class Room:
    """So many tokens, handed out in the order in which they are asked for. It belongs to the event loop."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = size
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    @property
    def is_awaited(self) -> bool:
        return self._line.locked()

    async def take(self, tokens: int) -> None:
        assert tokens <= self.size
        async with self._line:
            while self._free < tokens:
                self._freed.clear()
                await self._freed.wait()
            self._free -= tokens

    def give_back(self, tokens: int, still_used: int = 0) -> None:
        """Return what was taken. The tokens that an abandoned request may be `still_used` by come back later."""
        self._free += tokens - still_used
        self._freed.set()
        if still_used:
            asyncio.get_running_loop().call_later(_NOTICING_SECONDS, self.give_back, still_used)
