"""Compiles grammars to snapshots, versions them in SQL and publishes them to decoders.

The names exported here are public. The modules behind them are not.
"""

from compiler_service.compile.compiler import compile_grammar
from compiler_service.errors import GrammarError

__all__ = ["GrammarError", "compile_grammar"]
