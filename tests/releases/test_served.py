"""A release's requests, programs and half-finished outputs, against services that start from its data.

One decoder serves them all. It starts from the release's folder with no compiler, which joins it later.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from guiderail.cli import app
from tests.releases import record
from tests.releases.errata import routes_of
from tests.releases.promises import inlined, losses, promised_in, recorded_in
from tests.support.models import byte_tokenizer


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.copytree(release / "decoder", folder / "decoder")
    return folder


@pytest.fixture(scope="module")
def terse_model(folder, tiny_model):
    """The tiny model, made to write whitespace only where it must.

    A decoder leaves the layout of JSON to the model, and a random one may fill any budget with spaces. Here the first
    number of each hidden state is large and positive, and only the logits of whitespace read it. They lose by about 70,
    which no rounding or sampling can undo.
    """
    model = shutil.copytree(tiny_model, folder / "model")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 30
    weights["model.norm.weight"][0] = 1
    weights["lm_head.weight"][:, 0] = 0
    weights["lm_head.weight"][byte_tokenizer().encode(" \t\n\r"), 0] = -10
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.fixture(scope="module")
def decoder(folder, terse_model):
    with record.decoder(folder, terse_model) as url:
        yield url


@pytest.fixture(scope="module")
def exchanges_alone(release, decoder):
    return replayed(release, {"decoder alone": decoder})


@pytest.fixture(scope="module")
def urls(release, folder, decoder, exchanges_alone):  # A compiler changes the folder, so those must come first.
    with record.compiler(folder, release) as registry:
        yield {"decoder": decoder, "registry": registry}


@pytest.fixture(scope="module")
def exchanges(release, urls):
    return replayed(release, urls)


def replayed(release, urls):
    """Return the recorded exchanges with these services, and what they come to today, each by its line."""
    numbered = enumerate(record.read_exchanges(release), 1)
    recorded = {f"line {number}, {one['request']}": one for number, one in numbered if one["to"] in urls}
    assert recorded
    today = {name: record.replay(one, urls[one["to"]]) for name, one in recorded.items()}
    return {name: promised_in(one) for name, one in recorded.items()}, today


def test_its_decoders_folder_serves_registered_versions_with_no_compiler(exchanges_alone):
    assert losses(*exchanges_alone) == []


def test_its_requests_get_the_replies_that_they_did(exchanges):
    assert losses(*exchanges) == []


def test_its_routes_take_the_same_fields(release, urls):
    assert losses(inlined(routes_of(release)), inlined(record.describe_routes(urls))) == []


@pytest.mark.usefixtures("exchanges")  # Some labels appear only once a request has ended.
def test_its_metrics_have_the_same_types_and_labels(release, decoder):
    assert losses(recorded_in(release, "metrics"), record.describe_metrics(decoder)) == []


@pytest.mark.usefixtures("exchanges")  # They were recorded before the programs registered anything.
def test_its_programs_print_what_they_did(release, urls):
    printed = {path.stem: record.run_program(path, urls) for path in sorted(release.glob("programs/*.py"))}
    assert printed and printed == {path.stem: path.read_text().splitlines() for path in release.glob("programs/*.out")}


@pytest.fixture
def resume(release, urls, tmp_path, monkeypatch):
    def run(name):
        monkeypatch.chdir(tmp_path)
        Path("in.txt").write_text("one\ntwo\n")
        Path("short.json").write_text('{"type": "string", "maxLength": 2}')
        output = Path(shutil.copy(release / name, name))
        words = "batch", "in.txt", "--schema", "short.json", "-o", name, "--url", urls["decoder"]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert output.read_bytes().startswith((release / name).read_bytes())
        return output

    return run


def test_its_half_finished_csv_resumes_with_its_own_columns(resume):
    with resume("half.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *records = csv.reader(file)
    assert [(row[0], len(row)) for row in records] == [("1", len(header)), ("2", len(header))]


def test_its_half_finished_json_lines_resume(resume):
    assert [json.loads(line)["line"] for line in resume("half.jsonl").read_bytes().splitlines()] == [1, 2]
