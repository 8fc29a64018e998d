"""Limits on a count that is kept outside an automaton: characters in a lexeme, or items in a rule.

To rule out dead ends, the matcher must know whether the count can still finish within its limits. The slack table
answers that. `slack[need, state]` is the least overshoot of any ending that counts at least `need` more from `state`.
Rows soon repeat, so the table stops at the first repeat, and its size does not depend on the limits.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guiderail_shared.jit import Ints, kernel

UNBOUNDED = 1 << 29
NEVER = 1 << 30  # The slack of a state that has no such ending.
NO_SLACK: Ints = np.frombuffer(b"", np.int32).reshape(0, 0)  # Tells a kernel that nothing is counted.


@dataclass(frozen=True, eq=False)
class Bounds:
    least: int
    most: int
    slack: Ints
    loop: int  # The row that would come after the last.

    def admits(self, count: int, state: int) -> bool:
        """Whether some ending from `state` brings `count` within the limits."""
        return fits(self.slack, self.loop, state, self.least - count, self.most - count)

    def bump(self, count: int) -> int:
        """One more, except that all counts past a lone lower limit are the same."""
        return count if count >= self.least and self.most == UNBOUNDED else count + 1

    def outlook(self, count: int, horizon: int) -> tuple[int, int]:
        """What is still needed and what still fits, alike for all counts that `horizon` steps cannot tell apart."""
        need, room = max(self.least - count, 0), self.most - count
        if room >= max(need, horizon) + self._most_slack:
            room = UNBOUNDED
        period = len(self.slack) - self.loop
        skipped = max(need - horizon - self.loop, 0) // period * period
        return need - skipped, room if room == UNBOUNDED else room - skipped

    @cached_property
    def _most_slack(self) -> int:
        return int(np.max(self.slack, where=self.slack < NEVER, initial=0))


@kernel()
def fits(slack: Ints, loop: int, state: int, need: int, room: int) -> bool:
    """Whether some ending from `state` counts at least `need` and at most `room`."""
    need = max(need, 0)
    row = need if need < len(slack) else loop + (need - loop) % (len(slack) - loop)
    return bool(need + slack[row, state] <= room)
