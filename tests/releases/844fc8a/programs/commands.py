"""A script around the command line, which reads what `--json` prints."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def guiderail(line):
    command = [sys.executable, "-m", "guiderail", *line.split(), "--json"]
    return json.loads(subprocess.check_output(command, cwd=folder))


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "yes.regex").write_text("yes")
    Path(folder, "rows.txt").write_text("one\ntwo\n")
    print(guiderail("schema register answer yes.regex")["version"], guiderail("schema list answer"))
    reply = guiderail("generate Hello --registry answer/latest")
    print(reply["text"], reply["usage"]["completion_tokens"])
    summary = guiderail("batch rows.txt --registry answer/1 -o out.jsonl")
    print([summary[name] for name in ("rows", "ok", "closed", "error")])
    for row in map(json.loads, Path(folder, "out.jsonl").read_text().splitlines()):
        print([row[name] for name in ("line", "input", "output", "status", "key")])
