"""Runs the official JSON Schema Test Suite. Fails if an invalid instance is allowed, or if any file's count falls.

python -m benchmarks.conformance json-schema-test-suite-2020-12.tar.xz
"""

import json
import sys
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from compiler_service import GrammarError, compile_grammar
from guiderail_shared import BannedTokenError, Matcher, Snapshot, Vocabulary

BASELINE = Path(__file__).with_suffix(".json")
_FOLDER = "tests/draft2020-12/"
_BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), b""], [256])

Counts = Mapping[str, int]


def files(archive: Path) -> Iterator[tuple[str, list[Any]]]:
    with tarfile.open(archive) as members:
        for member in members:
            _, folder, name = member.name.partition(_FOLDER)
            if folder and name.endswith(".json") and (contents := members.extractfile(member)):
                yield name, json.load(contents)


def run(groups: list[Any], *, verbose: bool = False) -> Counts:
    """Count the instances that the compiler allows and blocks. A refused schema allows nothing."""
    counts = Counter(dict.fromkeys(("valid", "valid_allowed", "invalid", "invalid_allowed"), 0))
    for group in groups:
        snapshot, refusal = None, ""
        try:
            snapshot = compile_grammar(group["schema"], key_order="any")
        except GrammarError as error:
            refusal = f" ({error})"
        for test in group["tests"]:
            kind = "valid" if test["valid"] else "invalid"
            is_allowed = snapshot is not None and _allows(snapshot, test["data"])
            counts.update({kind: 1, f"{kind}_allowed": is_allowed})
            if is_allowed != test["valid"] and (is_allowed or verbose):
                verdict = "ALLOWED" if is_allowed else "rejected"
                print(f"{verdict}: {group['description']}: {test['description']}{refusal}")
    return counts


def failures(results: Mapping[str, Counts], baseline: Mapping[str, int]) -> Iterator[str]:
    """List the ways in which results fall short. The baseline holds each file's count of valid instances allowed."""
    for name, counts in results.items():
        if counts["invalid_allowed"]:
            yield f"{name}: {counts['invalid_allowed']} invalid allowed"
    for name, before in baseline.items():
        if name not in results:
            yield f"{name}: missing from the suite"
        elif results[name]["valid_allowed"] < before:
            yield f"{name}: {results[name]['valid_allowed']} valid allowed, down from {before}"


def _allows(snapshot: Snapshot, value: Any) -> bool:
    matcher = Matcher(snapshot, _BYTES)
    try:
        for byte in json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace"):
            matcher.accept(byte)
    except BannedTokenError:
        return False
    return matcher.is_complete


def main(
    suite: Path,
    update: Annotated[bool, typer.Option(help="Raise the baseline to the counts of a passing run.")] = False,
    verbose: Annotated[bool, typer.Option(help="List the valid instances that are rejected.")] = False,
) -> None:
    results = {name: run(groups, verbose=verbose) for name, groups in sorted(files(suite))}
    for part, is_optional in (("required", False), ("optional", True)):
        total: Counter[str] = Counter()
        for name in (name for name in results if name.startswith("optional/") == is_optional):
            total.update(results[name])
        print(
            part, *(f"{total[f'{kind}_allowed']} of {total[kind]} {kind};" for kind in ("valid", "invalid")), "allowed"
        )
    if problems := list(failures(results, json.loads(BASELINE.read_text()))):
        sys.exit("\n".join(problems))
    if update:
        counts = {name: counts["valid_allowed"] for name, counts in results.items()}
        BASELINE.write_text(json.dumps(counts, indent=2) + "\n")


if __name__ == "__main__":
    typer.run(main)
