"""What both services need: the snapshot format and its matcher, the link between them, and service plumbing.

The names exported here are public, and `shared` has them too. The modules behind them are not.
"""

from guiderail_shared.grammar.snapshot import Snapshot, SnapshotError
from guiderail_shared.matcher.matcher import BannedTokenError, Matcher
from guiderail_shared.parser.earley import AmbiguityError
from guiderail_shared.tokens.vocabulary import Vocabulary

__all__ = ["AmbiguityError", "BannedTokenError", "Matcher", "Snapshot", "SnapshotError", "Vocabulary"]
