import json
import subprocess
import sys
from datetime import datetime

PROGRAM = """
import logging, pathlib
from guiderail_shared.runtime.logs import REQUEST_ID, start_logging

start_logging()
REQUEST_ID.set("r1")
logging.getLogger("guiderail").info("%s\\n", "é", extra={"status": 200, "caller": None, "path": pathlib.Path("a")})
raise ValueError("sec" + "ret")
"""


def test_a_line_has_its_extra_fields_and_a_traceback_has_no_message():
    text = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False).stderr
    line, failure = map(json.loads, text.splitlines())
    assert datetime.fromisoformat(line.pop("time")).tzinfo
    extra = {"status": 200, "caller": None, "path": "a", "request_id": "r1"}
    assert line == {"level": "INFO", "logger": "guiderail", "message": "é\n", **extra}
    assert failure["traceback"].endswith("ValueError") and "secret" not in text
