import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast import UsageError
from abreast.data.formats.base import ReaderContext
from abreast.data.formats.csv import read_csv
from abreast.data.formats.json import read_json
from tests.data.reading import notes, read

RECORDS = [
    {"id": "a", "question": 'Café, "naïve"?', "answer": "007"},
    {"id": "b", "question": "Two\nlines", "answer": "NA"},
]
EXPECTED = [tuple(record.values()) for record in RECORDS]
CSV = 'id,question,answer\na,"Café, ""naïve""?",007\nb,"Two\nlines",NA\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def separated(separator):
    return CSV.replace(",", separator).replace(f"Café{separator}", "Café,")


def cells(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.id, row.prompt, row.label) for row in read(path, **options)]


FORMS = {
    "clean.csv": CSV,
    "semicolons.csv": separated(";"),
    "tabs.csv": separated("\t"),
    "tabs.tsv": separated("\t"),
    "spaces.csv": separated(", ").replace("007", "007 "),
    "windows.CSV": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "header-case.csv": CSV.replace("id,question,answer", "ID ,Question ,ANSWER"),
    "title.csv": "Questions, 2024 edition\n\n" + CSV,
    "excel.csv": "sep=;\n" + separated(";") + ";;\n;;\n",
    "blank-rows.csv": CSV.replace("007\n", "007\n\n  \n,,\n"),
    "trailing-separator.csv": CSV.replace("answer\n", "answer,\n").replace("007", "007,"),
    "joined.csv": CSV.replace("007\n", "007\nid,question,answer\n"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "clean.jsonl": JSONL,
    "loose.jsonl": "// exported\n" + JSONL.replace("}\n", "},\r\n\r\n"),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": JSONL,
    "indented.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_like_the_clean_file(tmp_path, name):
    assert cells(tmp_path / name, FORMS[name]) == EXPECTED


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert [(r.id, r.prompt, r.label) for r in read(tmp_path / "a.parquet")] == EXPECTED


def test_options_that_look_like_missing_values_stay_text(tmp_path):
    table = "question\tA\tB\tC\tD\tanswer\nWhich?\tNone\tNA\t007\tnull\tA\n"
    prompt = "Which?\nA. None\nB. NA\nC. 007\nD. null"
    assert cells(tmp_path / "a.tsv", table) == [(0, prompt, "A")]


def test_a_quote_in_an_unquoted_tsv_is_text(tmp_path):
    table = 'prompt\tanswer\n"Hi" means?\thello\n"open\t5"x\n'
    assert cells(tmp_path / "a.tsv", table) == [(0, '"Hi" means?', "hello"), (1, '"open', '5"x')]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nq,1\nq, with a comma,2\n", "line 3: 3 cells.*has 2"),
        ("a.csv", "question,answer\nq\n", "line 2: 1 cell,"),
        ("a.csv", 'question,answer\nq,1\n"open,2\nq,3\n', "line 3: a quoted cell"),
        ("a.csv", "question,answer,answer\nq,1,2\n", "line 1: .*'answer' twice"),
        ("a.csv", "question,Answer,answer\nq,1,2\n", "line 2: both 'Answer' and 'answer'"),
        ("a.csv", "question,problem\nq,p\n", "line 2: both .*--column prompt="),
        ("a.csv", "frage;antwort\nq;1\n", "line 2: no prompt column.*'frage', 'antwort'"),
        ("a.csv", "question,answer\n,1\n", "line 2: the prompt .* is empty"),
        ("a.csv", "question,answer\n", "holds no rows"),
        ("a.csv", "id,question\n1,q\n1,r\n", "line 3 .*an earlier row has this id"),
        ("a.jsonl", "", "holds no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n5\n', "line 2: a row must be an object"),
        ("a.json", '[{"prompt": "a"},\n', "ends before its array"),
        ("a.json", '{"prompt": {"0": "a"}}', "must be text or a list of turns"),
        ("a.parquet", "text", "as Parquet"),
        ("a.jsonl.gz", "text", "cannot read"),
        ("a.xlsx", "text", "as a workbook"),
        ("a.docx", "text", "unknown kind of file"),
    ],
)
def test_ambiguity_names_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        cells(tmp_path / name, content)


@pytest.mark.parametrize("name", ["data/missing.jsonl", "gsm9k", "/no/such/folder"])
def test_missing_data(name):
    with pytest.raises(UsageError, match="no such file or task"):
        read(name)


TEXT = st.text(st.sampled_from('ab ,;|\t\n"\\#[]{}é'), max_size=12)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(TEXT, TEXT), max_size=5), st.sampled_from(",;\t"))
def test_quoted_cells_come_back_as_written(rows, separator):
    rows = [row for row in rows if "".join(row).strip()]
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([("prompt", "answer"), *rows])
    found = read_csv(file, ReaderContext("a", {"prompt", "answer"}.__contains__))
    assert [tuple(record.values()) for _, record in found] == rows


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.dictionaries(TEXT, TEXT | st.none() | st.floats(0, 1), max_size=3), max_size=5),
    st.integers(1, 40),
)
def test_json_reads_the_same_wherever_a_block_ends(records, block):
    lines = "".join(f"// note\n{json.dumps(record)}\n" for record in records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("abreast.data.formats.json._BLOCK", block)
        found = list(read_json(io.StringIO(lines), ReaderContext("a", bool)))
    assert found == [(f"a, line {2 * n + 2}", record) for n, record in enumerate(records)]


def test_a_row_of_words_that_name_columns_is_not_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("Query\nquestion,topic,answer\nq,x,y\ntext,input,output\n")
    assert [row.prompt for row in read(tmp_path / "a.csv")] == ["q", "text"]
    (tmp_path / "a.csv").write_text("question,x,y\nq,1,2\nr,input,output\n")
    assert [row.prompt for row in read(tmp_path / "a.csv")] == ["q", "r"]


def test_the_object_around_the_rows_may_hold_other_lists(tmp_path):
    (tmp_path / "a.json").write_text('{"keywords": ["k"], "examples": [{"input": "q"}]}')
    assert [row.prompt for row in read(tmp_path / "a.json")] == ["q"]


@pytest.mark.parametrize("last", ['tall"\tc', 'tall\t5"'])
def test_stray_quotes_in_a_tsv_do_not_join_rows(tmp_path, last):
    table = f'question\tanswer\n"Go on\ta\nplain\tb\n{last}\n'
    prompts = [prompt for _, prompt, _ in cells(tmp_path / "a.tsv", table)]
    assert prompts == ['"Go on', "plain", last.partition("\t")[0]]
    assert "line 2: a quote opens here" in notes(tmp_path / "a.tsv")[0]


@pytest.mark.parametrize("cell", ["two\nlines", "def f():\n\treturn 1"])
def test_a_quoted_cell_of_a_tsv_may_span_lines(tmp_path, cell):
    assert cells(tmp_path / "a.tsv", f'question\tanswer\nq\t"{cell}"\n') == [(0, "q", cell)]
    assert not notes(tmp_path / "a.tsv")
