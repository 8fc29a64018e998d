"""How a file's labels are read, and how a reply is held against them."""

import json

import pytest

from guiderail.commands.common import CommandError
from guiderail.commands.evaluation.cautions import cautions
from guiderail.commands.evaluation.cells import CellError, CellReader
from guiderail.commands.evaluation.labels import read_labels
from guiderail.commands.evaluation.runs import Settings, prepare
from guiderail.commands.evaluation.scoring import mark_fields
from guiderail.commands.evaluation.shapes import Shape
from guiderail.commands.fields import pointer_of
from guiderail.commands.results import Result

TEXT, NUMBER, INTEGER, BOOLEAN = ({"type": name} for name in ("string", "number", "integer", "boolean"))
DATE, TIME, TEXTS = TEXT | {"format": "date"}, TEXT | {"format": "date-time"}, {"type": "array", "items": TEXT}
RISK = {"enum": ["none", "a, b", "[other]"]}
ORDER = {  # As pydantic writes one.
    "$defs": {
        "Item": {"properties": {"name": TEXT, "count": INTEGER}},
        "Buyer": {"properties": {"name": TEXT, "via": {"$ref": "#/$defs/Buyer"}}},
    },
    "properties": {
        "kind": {"enum": ["new_order", "refund"]},
        "total": {"anyOf": [NUMBER, {"type": "null"}]},
        "buyer": {"anyOf": [{"$ref": "#/$defs/Buyer"}, {"type": "null"}]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
    },
    "required": ["kind", "total"],
}
EXPECTED = {"kind": "new_order", "total": 12.5, "buyer": {"name": "Ann"}, "items": [{"name": "pen", "count": 2}]}
FIELDS = ["/kind", "/total", "/buyer/name", "/items/*/name", "/items/*/count"]


def shape_of(schema):
    return Shape.of(json.dumps(schema), {"count/1": json.dumps(INTEGER)}.get)


@pytest.fixture
def read(tmp_path):
    def read(text, schema=ORDER, template=None, system=None, column=None, ignored=(), skip_empty=False):
        (tmp_path / "rows").write_text(text)
        (tmp_path / "s.json").write_text(json.dumps(schema))
        settings = Settings(tmp_path / "s.json", None, template, system, [], "", None)
        versions = [prepare("candidate", settings, tmp_path / "rows", None, ("", None), {})]
        labels = read_labels(versions, column, ignored, skip_empty)
        return labels._replace(notes="\n".join([*labels.notes, *cautions(labels, versions)]))

    return read


@pytest.mark.parametrize(
    ("schema", "cells"),
    [
        (TEXT, {" 007 ": "007", "N/A": "N/A", "": None, "NULL": None, "'=1+1": "=1+1", "[sic]": "[sic]"}),
        (NUMBER, {"1.250": 1.25, "$1,250.50": 1250.5, "(3)": -3, "\u22122": -2, "1E+03": 1000, "n/a": None}),
        (NUMBER, {"12,5 €": 12.5, "1.250": 1250, "1\xa0250,5": 1250.5, "0,125": 0.125}),
        (INTEGER, {"1,250": 1250, "3.0": 3, "12345678901234567891": 12345678901234567891}),
        (BOOLEAN, {"TRUE": True, "no": False, "1": True, 0: False}),
        (DATE, {"2024-1-2": "2024-01-02", "2 Jan 2024": "2024-01-02", "2.1.2024": "2024-01-02"}),
        (DATE, {"1/31/24": "2024-01-31", "1/2/2024": "2024-01-02", "2024-01-02 00:00:00": "2024-01-02"}),
        ({"enum": ["in_stock", "None", "-1", "1"]}, {"In stock.": "in_stock", "none": "None", "-1": "-1", "-": None}),
        (TEXTS, {"a, b; c": ["a, b", "c"], "a,b": ["a", "b"], "['a', 'b']": ["a", "b"], '["a;"]': ["a;"], "a": ["a"]}),
        ({"items": {"$ref": "registry:count/1"}}, {"1|2": [1, 2], 3: [3]}),
        (TEXT, {"' =1": "=1", "'\uff0b1": "\uff0b1", "'tis": "'tis"}),
        (TEXTS, {"['a b' \"it's\"\n 'c\\' \"']": ["a b", "it's", "c' \""]}),
        (TIME, {"1/31/2024 9:05": "2024-01-31T09:05:00", "1/2/24, 2:30:10 PM": "2024-01-02T14:30:10"}),
        (TIME, {"31.1.2024": "2024-01-31T00:00:00", "2024-01-31 10:00+01:00": "2024-01-31 10:00+01:00"}),
        ({"items": RISK}, {"None": ["none"], "A, B": ["a, b"], "[other]": ["[other]"], "-": None}),
        ({"properties": {"risk": RISK}}, {"none": {"risk": "none"}, "n/a": None}),
        ({"properties": {"risks": {"items": RISK}}}, {"none": {"risks": ["none"]}, '["x"]': {"risks": ["x"]}}),
        ({"properties": {"spam": BOOLEAN}}, {True: {"spam": True}, 0: {"spam": False}}),
        (ORDER["properties"]["items"] | {"$defs": ORDER["$defs"]}, {'{"count": "2"}': [{"count": 2}]}),
    ],
)
def test_a_cell_is_read_as_its_fields_type(schema, cells):
    reader = CellReader()
    assert {cell: reader.read(cell, shape_of(schema)) for cell in cells} == cells


@pytest.mark.parametrize(
    ("schema", "cell", "cause"),
    [
        (NUMBER, "1,250", "may be 1.25 or 1250"),
        (INTEGER, "1.000", "may be 1.0 or 1000"),
        (NUMBER, "15%", "not a number"),
        (NUMBER, "$", "not a number"),
        (DATE, "01/02/2024", "may be 2024-01-02 or 2024-02-01"),
        (DATE, "45293", "not a date"),
        (BOOLEAN, "maybe", "neither true nor false"),
        (TEXTS, "[a, b", "not valid JSON"),
        (TIME, "01/02/2024 10:00", "may be 2024-01-02 or 2024-02-01"),
        (TIME, "1/31/2024 10:00 CET", "not a time"),
        (TEXT, ["a", "b"], "not of its field's type, which is string"),
        (NUMBER, {"value": 1}, "not of its field's type, which is number"),
        (ORDER, 3, "not of its field's type, which is object"),
        (ORDER, "refund", "'refund' is not of its field's type, which is object"),
    ],
)
def test_a_cell_with_no_one_reading_is_refused_with_its_cause(schema, cell, cause):
    with pytest.raises(CellError, match=cause):
        CellReader().read(cell, shape_of(schema))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"text": "a", "expected": EXPECTED}),
        json.dumps({"text": "a", "expected": json.dumps(EXPECTED)}),
        json.dumps({"text": "a", **EXPECTED}),
        f'text,Expected\na,"{EXPECTED}"',
        "text;Kind;TOTAL;buyer.name;items[0].name;items.0.count;/items/1/name\na;New order;12,5;Ann;pen;2;",
        "text,kind,expected_kind,expected.total,expected buyer/name,expected.items\n"
        f'a,x,new_order,12.5,Ann,"{EXPECTED["items"]}"',
    ],
)
def test_every_layout_of_labels_reads_the_same(read, text):
    labels = read(text)
    assert [case.expected for case in labels.cases] == [EXPECTED] and [*map(pointer_of, labels.fields)] == FIELDS


def test_a_conversations_last_answer_is_its_label_and_is_not_sent(read):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": json.dumps(EXPECTED)}]
    (case,) = read(json.dumps({"messages": messages})).cases
    assert (case.expected, case.rows[0].prompt) == (EXPECTED, messages[:1])


@pytest.mark.parametrize("content", ["high", '"high"', [{"type": "text", "text": '"high"'}]])
def test_a_last_answer_is_read_as_a_reply_is(read, content):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": content}]
    assert read(json.dumps({"messages": messages}), TEXT).cases[0].expected == "high"


def test_a_column_for_one_item_leaves_the_rest_of_its_list(read):
    line = {"text": "a", "expected": {"items": [{"name": "pen", "count": 2}, {"name": "ink"}]}}
    (case,) = read(json.dumps(line | {"expected.items.0.count": 3})).cases
    assert case.expected == {"items": [{"name": "pen", "count": 3}, {"name": "ink"}]}


def test_a_corrected_output_of_batch_is_read_by_its_columns(read):
    (case,) = read('text,output.kind,output\na,refund,"{""kind"": ""new_order"", ""total"": 1}"', column="output").cases
    assert case.expected == {"kind": "refund", "total": 1}


def test_a_plain_label_goes_to_the_field_of_its_name_or_to_the_only_one(read):
    assert read("text,Kind,total\na,refund,1", column="kind").cases[0].expected == {"kind": "refund"}
    assert read("text,expected\na,yes", {"properties": {"spam": BOOLEAN}}).cases[0].expected == {"spam": True}


def test_a_later_row_settles_an_ambiguous_one_and_an_unreadable_one_is_left_out(read):
    labels = read('text,total\na,"1,250"\nb,lots\nc,"3,5"')
    assert [case.expected["total"] for case in labels.cases] == [1.25, 3.5]
    assert labels.left_out == {3: "in 'total', 'lots' is not a number; write a number as 1250.5"}


def test_an_empty_cell_expects_no_value_unless_no_reply_could_have_none(read):
    text = "text,kind,total\na,refund,\nb,,3\nc,,"
    labels = read(text)
    assert [case.fields for case in labels.cases] == [[("kind",), ("total",)], [("total",)]]
    assert "not sent: 4." in labels.notes and "/kind (1)" in labels.notes
    assert [case.fields for case in read(text, skip_empty=True).cases] == [[("kind",)], [("total",)]]
    lines = '{"text": "a", "expected": {"total": 1}}\n{"text": "b", "expected": {}}\n{"text": "c"}'
    assert [case.line for case in read(lines).cases] == [1, 2]
    schema = {"properties": {"tags": TEXTS | {"minItems": 1}}, "required": ["tags"]}
    assert [case.line for case in read("text,tags\na,x\nb,", schema).cases] == [2]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("text,kind\na,refund", {"template": "{text} {Kind}"}, "'kind' holds expected values, but it is in the prompt"),
        ("text,expected\na,{}", {"template": "{text} {expected}"}, "'expected' holds expected values"),
        ("text,label\na,refund", {}, "no column holds expected values"),
        ("text,kind\na,refund", {"column": "gold"}, "no column is named 'gold'; there are text, kind"),
        ("text,kind\na,refund", {"ignored": ["knid"]}, "no such field"),
        ("text,items.0.name\na,pen", {"ignored": ["items.0.name"]}, "scored together"),
        ("text,items.*.name\na,pen; ink", {}, "needs an item's number"),
        ("text,kind\na,", {}, "no row has an expected value"),
        ("text,total\na,x", {}, "no row can be used; line 2"),
        ('{"text": "a", "expected": {"type": 1}}', {}, "no schema has a field for are not scored: /type"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused_with_its_cause(read, text, options, cause):
    with pytest.raises(CommandError, match=cause):
        read(text, **options)


def test_an_ignored_field_may_be_in_the_prompt(read):
    assert read("text,kind,total\na,refund,1", template="{text} {kind}", ignored=["/kind"]).fields == [("total",)]
    labels = read("text,items.0.name,items.0.count\na,pen,lots", ignored=["/items/*/count"])
    assert (labels.fields, labels.left_out) == ([("items", "*", "name")], {})


def test_what_would_mislead_is_noted(read):
    example = "Please send my money back"
    text = f"text,hint,kind,totl\n{example},refnd,refnd,1\nb,refund,refund,1\nb,refund,refund,1"
    notes = read(text, template="{text} {hint}", system=f"For example: {example}").notes
    for part in (
        "nor scored: totl",
        "no row labels are not scored: /total, /buyer, /items",
        "'refnd' (line 2)",
        "'hint' is the answer to /kind",
        "surer than they are: 1 of 3",
        "perhaps with their answers: 2.",
    ):
        assert part in notes


@pytest.mark.parametrize(
    ("wanted", "given", "usual", "exact"),
    [
        ("Café  d\u2019Or", "CAFE\u0301 d'Or", "right", "wrong"),
        ("3", 3.0, "right", "right"),
        ("007", "7", "wrong", "wrong"),
        (1, True, "wrong", "wrong"),
        (None, "", "right", "right"),
        (None, 0, "invented", "invented"),
        (False, None, "missed", "missed"),
        (["a", "b"], ["b", "a"], "right", "wrong"),
        (["a", "b"], ["a", "b", "b"], "wrong", "wrong"),
        ("2024-01-02 10:00", "2024-01-02T10:00:00Z", "right", "wrong"),
        ("2024-01-02T10:00+01:00", "2024-01-02T10:00:00Z", "wrong", "wrong"),
    ],
)
def test_a_value_is_judged(wanted, given, usual, exact):
    marks = (
        mark_fields({"a": wanted}, Result("ok", {"a": given}), [("a",)], shape_of({}), one) for one in (False, True)
    )
    assert [one["a",].outcome for one in marks] == [usual, exact]


def test_options_that_differ_only_in_case_are_different_answers():
    unit = {"enum": ["mW", "MW"]}
    shape = shape_of({"properties": {"a": unit, "b": {"items": unit}, "c": {"items": {"properties": {"a": unit}}}}})
    wanted = {"a": "mW", "b": ["mW", "MW"], "c": [{"a": "mW"}]}
    result = Result("ok", {"a": "MW", "b": ["MW", "mW"], "c": [{"a": "MW"}]})
    marks = mark_fields(wanted, result, [("a",), ("b",), ("c", "*", "a")], shape, False)
    assert [mark.outcome for mark in marks.values()] == ["wrong", "right", "wrong"]
    renamed = Shape.either(shape_of({"enum": [one]}) for one in ("high", "High"))
    assert mark_fields("high", Result("ok", "High"), [()], renamed, False)[()].is_right


def test_what_befell_a_root_list_counts_for_the_fields_of_its_items():
    result = Result("closed", [{"a": 1}], [""], [{"field": "", "keyword": "maxItems"}])
    (mark,) = mark_fields([{"a": 1}, {"a": 2}], result, [("*", "a")], shape_of({}), False).values()
    assert (mark.outcome, mark.is_closed, mark.is_overruled) == ("wrong", True, True)


def test_pythons_nan_is_an_empty_label(read):
    labels = read('{"text": "a", "kind": "refund", "total": NaN}\n{"text": "b", "total": Infinity}')
    assert [case.expected for case in labels.cases] == [{"kind": "refund", "total": None}] and 2 in labels.left_out


def test_items_are_paired_before_their_fields_are_judged_and_a_tuple_keeps_its_order():
    wanted = {"items": [{"name": "pen", "count": 2}, {"name": "ink", "count": 1}]}
    given = {"items": [{"name": "ink", "count": 5}, {"name": "pen", "count": 2}]}
    confidence = {"/items/0/name": 0.9, "/items/0/count": 0.2, "/items/1/name": 0.8, "/items/1/count": 0.7}
    result = Result("overruled", given, [], [{"field": "/items/0/count"}], confidence=confidence)
    fields = [("items", "*", "name"), ("items", "*", "count")]
    assert list(mark_fields(wanted, result, fields, shape_of(ORDER), False).values()) == [
        ("right", ["pen", "ink"], 0.8, False, False),
        ("wrong", [2, 5], 0.2, False, True),
    ]
    swapped = Result("ok", {"items": [{"name": "ink", "count": 2}, {"name": "pen", "count": 1}]})
    assert not all(mark.is_right for mark in mark_fields(wanted, swapped, fields, shape_of(ORDER), False).values())
    pair = shape_of({"prefixItems": [NUMBER, NUMBER]})
    assert not mark_fields([1, 2], Result("ok", [2, 1]), [()], pair, False)[()].is_right
