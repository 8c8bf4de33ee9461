"""The room in a context that slots share."""

import asyncio

from tunelathe.serve.room import Room


def test_room_goes_to_requests_in_their_order_and_none_to_one_that_left():
    async def admitted():
        room, order = Room(10), []

        async def ask(name, tokens):
            await room.take(tokens)
            order.append(name)

        await room.take(6)
        asked = {"left": 10, "long": 9, "short": 1}
        tasks = {name: asyncio.create_task(ask(name, tokens)) for name, tokens in asked.items()}
        await asyncio.sleep(0)
        tasks.pop("left").cancel()
        await asyncio.sleep(0)
        assert order == []
        room.give_back(6)
        await asyncio.gather(*tasks.values())
        return order

    assert asyncio.run(admitted()) == ["long", "short"]
