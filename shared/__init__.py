"""What both services need: the snapshot format and its matcher, the wire messages, and HTTP serving, access and logs.

The names exported here are public. The modules behind them are not.
"""

from shared.matcher import BannedTokenError, Matcher
from shared.parser import AmbiguityError
from shared.snapshot import Snapshot, SnapshotError
from shared.vocabulary import Vocabulary

__all__ = ["AmbiguityError", "BannedTokenError", "Matcher", "Snapshot", "SnapshotError", "Vocabulary"]
