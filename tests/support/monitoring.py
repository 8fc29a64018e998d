"""Reads what the example alert rules and dashboard ask of Prometheus."""

import json
import re
from typing import NamedTuple

from ruamel.yaml import YAML

from tests.support.paths import EXAMPLES

_SELECTOR = re.compile(r"(guiderail_\w+)(?:\{(.*?)\})?")
_LABEL_LISTS = re.compile(
    r"(?:by|on) \((.*?)\)|label_values\(\w+, (\w+)\)|\{\{ ?(?:\$labels\.)?(\w+) ?\}\}|(\w+)[!=][=~]?\""
)


class Query(NamedTuple):
    selectors: list[tuple[str, dict[str, str]]]  # Each metric, with the values that its labels must equal.
    labels: set[str]  # All that it selects, groups or joins by, or shows in its legend or summary.


def example_queries():
    groups = YAML(typ="safe").load(EXAMPLES / "alerts.yml")["groups"]
    dashboard = json.loads((EXAMPLES / "dashboard.json").read_text())
    texts = [f"{rule['expr']} {rule['annotations']['summary']}" for group in groups for rule in group["rules"]]
    texts += [
        f"{one['expr']} {one['legendFormat']}" for panel in dashboard["panels"] for one in panel.get("targets", ())
    ]
    texts += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    return [_read(text) for text in texts]


def _read(text):
    selectors = [(name, dict(re.findall(r'(\w+)="(.*?)"', matchers))) for name, matchers in _SELECTOR.findall(text)]
    return Query(
        selectors, {label for found in _LABEL_LISTS.findall(text) for label in re.findall(r"\w+", "".join(found))}
    )
