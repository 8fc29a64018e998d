"""Limits on a count that is kept outside an automaton: characters in a lexeme, or items in a rule.

To rule out dead ends, the matcher must know whether the count can still finish within its limits. The slack table
answers that. `slack[need, state]` is the least overshoot of any ending that counts at least `need` more from `state`.
Rows soon repeat, so the table stops at the first repeat, and its size does not depend on the limits. For `(ab)*`:

    need   state 0   state 1 (after an `a`)
    0      0         1                        State 1 must read a `b`, which is one more than it needs
    1      1         0
    2      as row 0, so the table has two rows, and `loop` is 0

With a length from 3 to 5, the start needs 3 and has room for 5. Row 3 is row 1, so the shortest ending has 3 + 1
characters, and fits. `ababa` needs none and has room for none, but its slack is 1, so its last `a` is refused.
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
    """The least and the most of a count, with the slack table that tells whether they can still be met."""

    least: int
    most: int
    slack: Ints
    loop: int  # The row that would come after the last.

    def admits(self, count: int, state: int) -> bool:
        """Tell whether some ending from `state` brings `count` within the limits."""
        return fits(self.slack, self.loop, state, self.least - count, self.most - count)

    def is_safe(self, count: int) -> bool:
        """Tell whether `count` is admitted in every state, since it is enough and leaves room for any ending."""
        return self.least <= count <= self._last_safe_count

    def increment(self, count: int) -> int:
        """Add one to a count. With no upper limit it stops at the lower one, since all later counts are alike."""
        return count if count >= self.least and self.most == UNBOUNDED else count + 1

    def need_and_room(self, count: int, horizon: int) -> tuple[int, int]:
        """Return how much is still needed and how much still fits.

        Counts that `horizon` steps cannot tell apart get the same answer, so that they share their cached masks.
        """
        need, room = max(self.least - count, 0), self.most - count
        if room >= max(need, horizon) + self._most_slack:
            room = UNBOUNDED
        period = len(self.slack) - self.loop
        skipped = max(need - horizon - self.loop, 0) // period * period
        return need - skipped, room if room == UNBOUNDED else room - skipped

    @cached_property
    def _last_safe_count(self) -> int:
        return self.most - int(self.slack[0].max())

    @cached_property
    def _most_slack(self) -> int:
        return int(np.max(self.slack, where=self.slack < NEVER, initial=0))


@kernel()
def fits(slack: Ints, loop: int, state: int, need: int, room: int) -> bool:
    """Tell whether some ending from `state` counts at least `need` and at most `room`."""
    need = max(need, 0)
    row = need if need < len(slack) else loop + (need - loop) % (len(slack) - loop)
    return bool(need + slack[row, state] <= room)
