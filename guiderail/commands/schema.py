"""`guiderail schema`: the commands that work with the registry."""

import json
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from guiderail import exchanges
from guiderail.client import REGISTRY_URL
from guiderail.commands.check import print_report
from guiderail.commands.common import (
    ApiKey,
    AsJson,
    CommandError,
    RegistryUrl,
    SchemaType,
    print_json,
    print_table,
    reporting_errors,
    say,
)
from guiderail.http import ApiError, Http

app = typer.Typer(help="Work with the registry.", no_args_is_help=True)

Selector = Annotated[str, typer.Argument(help="A number, a label, or latest.")]
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_ALREADY_DELETED = (40404, 40406)


class _SubjectClient:
    """Calls the registry's routes below one subject."""

    def __init__(self, name: str, registry_url: str, api_key: str | None) -> None:
        self._url, self._http = exchanges.subject_url(registry_url, name), Http(api_key, 120)

    def call(self, method: str, *path: object, **request: Any) -> Any:
        return self._http.call(method, "/".join([self._url, *(quote(str(one), safe="") for one in path)]), **request)


@app.command()
@reporting_errors()
def register(
    subject: str,
    file: Path,
    kind: SchemaType = None,
    registry_url: RegistryUrl = REGISTRY_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Register a file as a subject's next version."""
    version = _SubjectClient(subject, registry_url, api_key).call(
        "POST", "versions", **exchanges.registration(file, kind)
    )
    if as_json:
        return print_json(version)
    say(exchanges.version_of(version).reference, "bold")
    for warning in version.get("warnings", ()):
        say(f"warning: {warning}", "yellow")
    return print_report(version["report"])


@app.command("list")
@reporting_errors()
def list_(
    subject: Annotated[str | None, typer.Argument()] = None,
    registry_url: RegistryUrl = REGISTRY_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List the subjects, or one subject's versions and labels."""
    if subject is None:
        names = Http(api_key, 120).call("GET", f"{registry_url.rstrip('/')}/subjects")
        return print_json(names) if as_json else say("\n".join(names) or "there are no subjects", stderr=not names)
    client = _SubjectClient(subject, registry_url, api_key)
    numbers, labels = client.call("GET", "versions"), client.call("GET", "labels")
    versions = [{"version": one, "labels": [name for name in labels if labels[name] == one]} for one in numbers]
    if as_json:
        return print_json(versions)
    return print_table(["version", "labels"], [[one["version"], ", ".join(one["labels"])] for one in versions])


@app.command()
@reporting_errors()
def show(
    subject: str,
    version: Selector = "latest",
    registry_url: RegistryUrl = REGISTRY_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show a version, its width report, and which decoders hold it."""
    client = _SubjectClient(subject, registry_url, api_key)
    found = client.call("GET", "versions", version)
    found |= {name: client.call("GET", "versions", found["version"], name) for name in ("report", "decoders")}
    if as_json:
        return print_json(found)
    say(f"{exchanges.version_of(found).reference} ({found['schemaType']})", "bold")
    is_json = found["schemaType"] == "JSON"
    say(json.dumps(json.loads(found["schema"]), indent=2, ensure_ascii=False) if is_json else found["schema"])
    print_report(found["report"])
    return say(f"{sum(one['holds'] for one in found['decoders'])} of {len(found['decoders'])} decoders hold it")


@app.command()
@reporting_errors()
def diff(
    subject: str,
    old: Selector,
    new: Selector = "latest",
    registry_url: RegistryUrl = REGISTRY_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show what changed between two versions."""
    found = _SubjectClient(subject, registry_url, api_key).call("GET", "versions", new, "diff", params={"from": old})
    if as_json:
        return print_json(found)
    for line in found["diff"]:
        say(line, _DIFF_STYLES.get(line[:1]))
    return None


@app.command()
@reporting_errors()
def label(
    subject: str,
    name: str,
    version: Annotated[str | None, typer.Argument(help="A number, another label, or latest.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the label.")] = False,
    registry_url: RegistryUrl = REGISTRY_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Point a label at a version, to roll it out or back."""
    if remove == (version is not None):
        raise CommandError("give either a version or --remove")
    client, number = _SubjectClient(subject, registry_url, api_key), None
    if remove:
        client.call("DELETE", "labels", name)
    else:
        number = client.call("GET", "versions", version)["version"]
        client.call("PUT", "labels", name, json={"version": number})
    if as_json:
        return print_json({"subject": subject, "label": name, "version": number})
    return say(f"{subject}/{name} is {'removed' if remove else f'version {number}'}")


@app.command()
@reporting_errors()
def delete(
    subject: str,
    version: Annotated[int | None, typer.Argument(min=1, show_default="all")] = None,
    permanent: Annotated[bool, typer.Option("--permanent", help="Also erase it from the database.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    registry_url: RegistryUrl = REGISTRY_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Delete a version, or a whole subject. Requests that name it then fail."""
    client, path = _SubjectClient(subject, registry_url, api_key), ("versions", version) if version else ()
    what = f"{subject}/{version}" if version else f"every version of {subject}"
    if not yes:
        typer.confirm(f"Delete {what}{' for good' * permanent}?", abort=True, err=True)
    try:
        deleted = client.call("DELETE", *path)
    except ApiError as error:
        if not (permanent and error.code in _ALREADY_DELETED):
            raise
    if permanent:
        deleted = client.call("DELETE", *path, params={"permanent": "true"})
    return print_json({"deleted": [deleted] if version else deleted}) if as_json else say(f"deleted {what}")
