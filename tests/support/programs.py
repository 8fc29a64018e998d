"""The example programs, and what each must print when the small model runs it."""

import json
import os
import re
import subprocess

from tests.support.paths import EXAMPLES

FOLDER = EXAMPLES / "programs"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))


def check(name, python, url, package="guiderail"):
    source = (FOLDER / f"{name}.py").read_text().replace("import guiderail as", f"import {package} as")
    output = subprocess.check_output([python, "-c", source], env=os.environ | {"GUIDERAIL_URL": url}, timeout=200)
    printed = json.loads(output.splitlines()[-1])
    match name:
        case "extraction":
            assert printed["orders"] == [["ORD-48213", "angry"], ["ORD-90517", "happy"]]
            assert re.fullmatch("[一-龥]{2,4}", printed["city"]["name"])
        case "candidates":
            assert len(printed["candidates"]) == 3 and printed["best"] in printed["candidates"]
        case "branching":
            assert printed == [["money", "25"], ["software", "Firefox"]]
        case _:
            assert printed == ["1217", "Lima"]
