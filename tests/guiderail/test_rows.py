"""The files that `batch` and `bench` read, and the results that `batch` writes and resumes from."""

import csv
import io
import json

import pytest

from guiderail.commands.common import CommandError
from guiderail.commands.results import Csv, JsonLines, OpenAiLines, Result, key_of, progress_in
from guiderail.commands.rows import InputRow, read_rows

TABLE = [["id", "Message text"], ["1", 'Café, "hot";\nnow'], ["2", "€5 | off"]]
PROMPTS = ['Say {"a": 1}: Café, "hot";\nnow', 'Say {"a": 1}: €5 | off']


def read(tmp_path, data, name="rows.csv", template='Say {"a": 1}: {message text}', encoding=None):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_rows(path, template, encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", [[], [["Export, by hand"], [], ["", ""]]])
def test_a_spreadsheets_csv_reads_as_a_clean_one(tmp_path, encoding, delimiter, above):
    rows = [*above, *([*row, ""] for row in TABLE), ["", "", ""], []]
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    found = read(tmp_path, text.getvalue().replace("\n", "\r\n").encode(encoding))
    assert [row.prompt for row in found] == PROMPTS
    assert [row.input for row in found] == [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]


def test_a_bad_row_keeps_its_place_and_spoils_no_other(tmp_path):
    rows = read(tmp_path, 'id,text\n1,"open\n2,é\n3,a,b\n4\n5,\n'.encode() + b"6,\xff\n7,z", template=None)
    causes = ["quotes", "", "3 cells", "no 'prompt'", "empty", "not text", ""]
    assert [(row.line, bool(row.error)) for row in rows] == [(n, bool(one)) for n, one in enumerate(causes, 2)]
    assert all(cause in row.error for row, cause in zip(rows, causes, strict=True))
    chat = [{"role": "user", "content": "a"}]
    lines = ['{"prompt": "a\u2028b"}', "{oops", "", '"c"', "[1]", json.dumps({"messages": chat}), '{"text": NaN}']
    rows = read(tmp_path, "\n".join(lines), "rows.jsonl", None)
    assert [(row.line, row.prompt) for row in rows if not row.error] == [(1, "a\u2028b"), (4, "c"), (6, chat)]
    assert len(rows) == 6


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"url": "/chat/completions", "method": "post"}, ""),
        ({"custom_id": "a"}, "line 1 has the same custom_id"),
        ({"custom_id": None}, "no custom_id"),
        ({"method": "GET"}, "not POST"),
        ({"url": "/v1/embeddings"}, "/v1/embeddings, and must be one of"),
        ({"body": "{}"}, "body is not a JSON object"),
    ],
)
def test_a_line_of_a_batch_file_is_a_request_or_has_a_cause(tmp_path, changes, cause):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"n": 2, "stream": True}}
    first, second = read(tmp_path, f"{json.dumps(line)}\n{json.dumps(line | {'custom_id': 'b'} | changes)}", "a", None)
    assert first.prompt == ("/v1/chat/completions", {"n": 2})
    assert cause in second.error if cause else (second.prompt, second.error) == (first.prompt, "")


def test_one_column_may_hold_commas_and_another_encoding_can_be_named(tmp_path):
    rows = read(tmp_path, 'prompt\nёж, щи\n"a;b"'.encode("cp1251"), template=None, encoding="cp1251")
    assert [row.prompt for row in rows] == ["ёж, щи", "a;b"]


@pytest.mark.parametrize(
    ("data", "template", "cause"),
    [
        ("a,b\n1,2", None, "no header"),
        ("a,A\n1,2", "{a}", "two columns"),
        ("a\n", "{a}", "no rows"),
        ("a", "a", "braces"),
        ('[\n{"a": 1}]', "{a}", "JSON array"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(tmp_path, data, template, cause):
    with pytest.raises(CommandError, match=cause):
        read(tmp_path, data, template=template)


def test_no_text_in_a_csv_becomes_a_formula():
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1", "\uff1d1"]
    for text in texts:
        formatter = Csv([row := InputRow(1, {text: text, "n": "-5"})], ["a", "b"])
        data = formatter.header + formatter.record(row, Result("ok", {"a": text, "b": -2}, error=text), "key")
        header, cells = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""))
        assert [header[1], cells[1], cells[3], cells[7]] == [f"'{text}"] * 4
        assert (cells[2], cells[4], json.loads(cells[5])["a"]) == ("-5", "-2", text)


@pytest.mark.parametrize("kind", [JsonLines, OpenAiLines, Csv])
def test_wherever_an_output_is_torn_the_whole_records_are_kept(kind):
    forged = b"".join(one.ending("ok", "0" * 16) for one in (JsonLines(), OpenAiLines(), Csv([], [])))
    rows = [InputRow(line, {"text": f"é\n{forged.decode()}"}) for line in range(3)]
    formatter, keys = Csv(rows, []) if kind is Csv else kind(), [key_of(row, {}) for row in rows]
    records = [
        formatter.record(row, Result("ok", row.input, reply=row.input), key)
        for row, key in zip(rows, keys, strict=True)
    ]
    ends = [len(formatter.header + b"".join(records[:count])) for count in range(1, 4)]
    data = formatter.header + b"".join(records)
    for cut in range(len(data) + 1):
        whole = [end for end in ends if end <= cut]
        end, statuses = progress_in(data[:cut], formatter, keys)
        assert (end, statuses.total()) == (max(whole, default=0), len(whole))
    for foreign, own in ((b"notes\n", keys), (b'{"line": 1}\n', keys), (data, keys[1:]), (data, keys[:2])):
        with pytest.raises(CommandError, match="--overwrite"):
            progress_in(foreign, formatter, own)
