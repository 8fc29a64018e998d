import asyncio

from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER, FairSemaphore


class Borrowers:
    def __init__(self, turns):
        self.turns, self.served, self.tasks = turns, [], {}

    async def ask(self, *names, amount=1):
        """A name's first letter is its key."""
        for name in names:
            self.tasks[name] = asyncio.create_task(self._hold(name, amount))
        await self._settle()

    async def end(self, *names):
        for name in names:
            self.tasks[name].cancel()
            await self._settle()

    async def _hold(self, name, amount):
        CURRENT_CALLER.set(name[0].strip())
        async with self.turns.take(amount):
            self.served.append(name)
            await asyncio.Event().wait()

    async def _settle(self):
        for _ in range(5):
            await asyncio.sleep(0)


async def test_keys_take_turns_and_a_claim_that_is_given_up_takes_none():
    all_ = Borrowers(FairSemaphore(1))
    await all_.ask("a1", "a2", "a3", "a4", "b1", "b2", "c1")
    await all_.end("c1", "a1", "a2", "b1", "a3", "b2", "a4")
    assert all_.served == ["a1", "a2", "b1", "a3", "b2", "a4"]


async def test_a_key_leaves_the_reserve_but_a_server_without_keys_uses_it():
    keyed, keyless = Borrowers(FairSemaphore(3, reserve=1)), Borrowers(FairSemaphore(3, reserve=1))
    await keyed.ask("a1", "a2", "a3", "b1")
    await keyless.ask(" 1", " 2", " 3", " 4")
    assert (keyed.served, keyless.served) == (["a1", "a2", "b1"], [" 1", " 2", " 3"])
    await keyed.end(*keyed.tasks)
    await keyless.end(*keyless.tasks)


async def test_a_large_claim_is_not_passed_for_ever_by_small_ones():
    all_ = Borrowers(FairSemaphore(4))
    await all_.ask("a1")
    await all_.ask("b1", amount=4)
    await all_.ask("a2")
    await all_.end("a1", "b1", "a2")
    assert all_.served == ["a1", "b1", "a2"]
