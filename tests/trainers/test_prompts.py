import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from dataproto import DataProtoError
from trainers.cli import main
from trainers.prompts import read_prompts

ROWS = [
    {"prompt": 'Say "hi", then;\nstop', "answer": "007"},
    {"prompt": "Café\u2028?", "answer": ""},
]
CSV = 'prompt,answer\n"Say ""hi"", then;\nstop",007\nCafé\u2028?,\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, content, keys=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_prompts(tmp_path / name, keys).values())


def separated_by(separator):
    return (
        CSV.replace(",answer", f"{separator}answer")
        .replace(",007", f"{separator}007")
        .replace("?,", f"?{separator}")
    )


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("p.csv", CSV), ("p.jsonl", JSONL)])
def test_any_encoding_and_line_end(tmp_path, encoding, line_end, name, text):
    assert read(tmp_path, name, text.replace("\n", line_end).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", separated_by(";")),
        ("p.TSV", separated_by("\t")),
        ("p.txt", separated_by("\t")),
        ("p.txt", "My prompts\n\n" + separated_by("\t")),
        ("p.csv", separated_by(", ")),
        ("p.csv", "Top 1,000 questions\n" + CSV),
        ("p.csv", "Exported,2026-01-05\n" + CSV),
        ("p.jsonl", "\n".join(json.dumps({"data": [row]}) for row in ROWS)),
        ("p.csv", "sep=;\n" + separated_by(";")),
        ("p.csv", CSV.replace("prompt,answer", " Prompt,ANSWER,")),
        ("p.csv", "My prompts, version 2\n,\n\n" + CSV + ",\n\n"),
        ("p.csv", "," + CSV.replace('\n"', '\n0,"').replace("\nCafé", "\n1,Café")),
        ("p.jsonl", "\n" + JSONL.replace("\n", "\n  \n").replace('"prompt"', '"Prompt"')),
        ("p.jsonl", json.dumps(ROWS, indent=2)),
        ("p.json", JSONL),
        ("p.json", json.dumps({"data": ROWS})),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    assert read(tmp_path, name, text) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [("p.txt", "a, b \n\nc;d"), ("p.csv", "Prompt\na, b\nc;d\n"), ("p.json", '["a, b", "c;d"]')],
)
def test_prompts_alone(tmp_path, name, text):
    assert read(tmp_path, name, text) == [{"prompt": "a, b"}, {"prompt": "c;d"}]


def test_a_column_is_found_in_the_case_it_was_typed(tmp_path):
    [row] = read(tmp_path, "p.csv", "Prompt,Answer\na,b\n")
    assert row["Answer"] == row.get("ANSWER") == row["answer"] == "b"


def test_verls_parquet_layout(tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "1+1?"}], "reward_model": {"ground_truth": "2"}}
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    assert list(read_prompts(tmp_path / "p.parquet").values()) == rows


def test_rows_that_have_a_role_and_a_content_are_no_chat(tmp_path):
    rows = [{"prompt": p, "role": "teacher", "content": "context"} for p in "ab"]
    assert read(tmp_path, "p.json", json.dumps(rows)) == rows


def test_a_prompt_that_ends_in_the_word_prompt_is_no_header(tmp_path):
    prompts = ["Name a colour.", "Define this word:\tprompt", "What is 2+2?"]
    assert read(tmp_path, "p.txt", "\n".join(prompts)) == [{"prompt": p} for p in prompts]


def test_a_fence_inside_a_quoted_prompt_is_text(tmp_path):
    assert read(tmp_path, "p.csv", 'prompt\n"Fix:\n```\nx\n```\n"') == [
        {"prompt": "Fix:\n```\nx\n```\n"}
    ]


def test_indented_code_in_a_tsv_is_one_prompt(tmp_path):
    rows = read(tmp_path, "p.tsv", 'id\tprompt\n1\t"def f():\n\treturn 1"\n')
    assert rows == [{"id": "1", "prompt": "def f():\n\treturn 1"}]


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("prompt", pyarrow.array(["b"]), "two columns are named 'prompt'"),
        ("when", pyarrow.array([2**60], pyarrow.timestamp("us")), "column 'when'"),
    ],
)
def test_a_parquet_column_that_cannot_be_read_is_named(tmp_path, name, column, message):
    table = pyarrow.table([pyarrow.array(["a"]), column], names=["prompt", name])
    pyarrow.parquet.write_table(table, tmp_path / "p.parquet")
    with pytest.raises(DataProtoError, match=message):
        read_prompts(tmp_path / "p.parquet")


BROKEN = [
    ("p.csv", "prompt,answer\na,1\nb, c,2\n", "line 3: there are 3 values"),
    ("p.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: .*quote"),
    ("p.csv", "prompt,answer\n,1\n", "line 2: .*not empty"),
    ("p.csv", "question,answer\na,1\n", "line 1: no column is named 'prompt'"),
    ("p.csv", "prompt,Prompt\na,b\n", "line 1: two columns"),
    ("p.csv", "Prompt\n\nprompt,answer\na,1\n", "line 1: .*line 3 could be the header"),
    ("p.csv", "Prompt, answer pairs\nprompt,answer\na,1\n", "line 2: this is a header"),
    ("p.csv", "question,type\nQ1,prompt\nQ2,chat\n", "line 1: .*line 2 could be the header"),
    ("p.tsv", 'prompt\tanswer\n"Go on\tA\nHe is 5 3"\tB\n', "line 2: a quote here joins 2"),
    ("p.jsonl", '["2+2?", "4"]\n["3+3?", "6"]', "line 1: .*must be text"),
    ("p.jsonl", '{"prompt": "a"}\n{"tags": ["math", "easy"]}', "line 2: no column"),
    ("p.txt", "a first prompt\nand a sec\0nd", "line 2: .*zero byte"),
    ("p.csv", "prompt\nok\ncafé\n".encode("cp1252"), "line 3: .*UTF-8"),
    ("p.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: .*not valid JSON"),
    ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*twice"),
    ("p.jsonl", '{"prompt": "a"}\n{"text": "b"}', "line 2: no column"),
    ("p.jsonl", '{"prompt": 5}', "line 1: .*text"),
    ("p.jsonl", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "line 1: .*64 levels"),
    ("p.jsonl", "[" * 100_000, "line 1: .*64 levels"),
    ("p.txt", "a\n" + "b" * 16_000_001, "line 2: .*limit"),
    ("p.csv", "prompt\n" + "b" * 16_000_001, "line 2: .*limit"),
    ("p.csv", "```csv\nprompt\na\n```\n", "line 4: .*Markdown fence"),
    ("p.txt", "```text\na\n```\nHope this helps!", "line 3: .*Markdown fence"),
    ("p.txt", "\n\n", "no prompts"),
    ("p.parquet", "PAR1", "not a whole Parquet"),
    ("p.jsonl.gz", gzip.compress(b'"a"' * 99)[:-9], "not a whole gzip"),
    ("p.jsonl.gz", gzip.compress(b" " * 10**6) * 600, "limit of 500 MB"),
    ("p.xlsx", "PK", "format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_gets_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataProtoError, match=message):
        read(tmp_path, name, content)


ALPACA = [
    {"instruction": "Add.", "input": "1, 2", "output": "3"},
    {"instruction": "Greet.", "input": "", "output": "Hi"},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", json.dumps(ALPACA)),
        ("p.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ALPACA)).encode())),
        ("p.csv", 'Alpaca\n\nInstruction,Input,Output\nAdd.,"1, 2",3\nGreet.,,Hi\n'),
        ("p.txt", "instruction\tinput\toutput\nAdd.\t1, 2\t3\nGreet.\t\tHi\n"),
    ],
    ids=range(4),
)
def test_several_prompt_keys_are_joined_and_a_wrong_one_is_refused(tmp_path, name, content):
    assert read(tmp_path, name, content, ["instruction", "Input"]) == [
        {"prompt": "Add.\n\n1, 2", **ALPACA[0]},
        {"prompt": "Greet.", **ALPACA[1]},
    ]
    with pytest.raises(DataProtoError, match="no column is named 'inptu'"):
        read(tmp_path, name, content, ["instruction", "inptu"])


@pytest.mark.parametrize(
    "row", [{"question": "Q", "answer": "#### 1"}, {"problem": "Q", "level": 1}]
)
def test_a_published_file_is_read_by_the_option_that_its_refusal_names(tmp_path, capsys, row):
    (path := tmp_path / "p.jsonl").write_text(json.dumps(row))
    assert main(["prompts", str(path)]) == 1
    assert f"{list(row)}. Name the prompt's with --prompt-key" in capsys.readouterr().err
    assert main(["prompts", str(path), "--prompt-key", next(iter(row))]) == 0
    assert json.loads(capsys.readouterr().out) == {"prompt": "Q", **row}


@pytest.mark.parametrize(
    ("header", "rest", "key", "first"),
    [
        ("Kind,Question,Answer", "sum,1+1?,2\n", "Question", "1+1?"),
        ("Question text,Correct answer", "Cue?,prompt\nSky?,blue\n", "Question text", "Cue?"),
        ("Question text,2024 answer", "A?,a\nCue?,prompt\nSky?,blue\n", "Question text", "A?"),
        ("Question text,Answer", '"Define:\nprompt\nplease",cue\n', "Answer", "cue"),
    ],
)
def test_a_header_with_no_prompt_has_its_columns_listed(tmp_path, header, rest, key, first):
    with pytest.raises(DataProtoError, match="line 1: .*--prompt-key") as refusal:
        read(tmp_path, "p.csv", f"{header}\n{rest}")
    assert str(header.split(",")) in str(refusal.value)
    assert read(tmp_path, "p.csv", f"{header}\n{rest}", [key])[0]["prompt"] == first


def test_parquet_structs_do_not_gain_each_others_fields(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "extra_info": {"x": 1}},
        {"prompt": [call, {"role": "tool", "content": "b"}], "extra_info": {"y": [1, None]}},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    assert list(read_prompts(tmp_path / "p.parquet").values()) == rows


@pytest.mark.parametrize("in_one_row", [False, True])
@pytest.mark.parametrize("store_schema", [False, True])
def test_a_tiny_parquet_file_that_expands_to_5_gb_is_refused(tmp_path, store_schema, in_one_row):
    column = pyarrow.DictionaryArray.from_arrays([0] * 5000, ["a" * 10**6])
    if in_one_row:
        messages = pyarrow.StructArray.from_arrays([column], ["content"])
        column = pyarrow.ListArray.from_arrays([0, 5000], messages)
    options = {"compression": "zstd", "store_schema": store_schema, "write_statistics": False}
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": column}), tmp_path / "p.parquet", **options
    )
    assert (tmp_path / "p.parquet").stat().st_size < 2000
    with pytest.raises(DataProtoError, match="limit of 500 MB"):
        read_prompts(tmp_path / "p.parquet")


@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 100},
        {"dictionary_pagesize_limit": 100, "write_batch_size": 10},
        {"use_dictionary": False, "column_encoding": {"prompt": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_parquet_reads_alike_however_it_is_encoded(tmp_path, options):
    rows = [{"prompt": f"q{n}", "tags": [{"name": f"t{n}"}] * (n % 3), "n": n} for n in range(600)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet", **options)
    assert list(read_prompts(tmp_path / "p.parquet").values()) == rows


def test_a_dotted_key_reaches_into_an_object_unless_a_column_has_that_name(tmp_path):
    chat = [{"role": "user", "content": "Q"}]
    rows = [
        {"Request": {"input": chat}},
        {"request": {"input": "inner"}, "request.input": "own"},
    ]
    found = read(tmp_path, "p.jsonl", "\n".join(map(json.dumps, rows)), ["request.input"])
    assert found == [{"prompt": chat, **rows[0]}, {"prompt": "own", **rows[1]}]
    assert read(tmp_path, "p.json", '{"a": {"b": {"c": "Q"}}}', ["a.b.c"])[0]["prompt"] == "Q"
    with pytest.raises(DataProtoError, match="named 'request.inptu'.*'Request.input'"):
        read(tmp_path, "p.json", json.dumps(rows), ["request.inptu"])


def test_rows_in_a_list_beside_other_keys_are_read_by_the_lists_name(tmp_path):
    examples = [{"input": "1+1?", "target": "2"}, {"input": "2+2?", "target": "4"}]
    text = json.dumps({"canary": "x", "keywords": ["sums"], "Examples": examples}, indent=2)
    with pytest.raises(DataProtoError, match="'Examples'.*COLUMN.FIELD.*list of rows"):
        read(tmp_path, "task.json", text)
    with pytest.raises(DataProtoError, match="no column is named 'question'.*'input', 'target'"):
        read(tmp_path, "task.json", text, ["examples.question"])
    rows = read(tmp_path, "task.json", text, ["examples.input"])
    assert rows == [{"prompt": each["input"], **each} for each in examples]


def test_a_prompt_may_be_an_item_of_a_list(tmp_path):
    text = '{"id": 1, "turns": ["Write.", "Again."]}\n{"id": 2, "turns": ["Sing."]}'
    with pytest.raises(DataProtoError, match=r"COLUMN\.0"):
        read(tmp_path, "q.jsonl", text, ["turns"])
    with pytest.raises(DataProtoError, match="line 2: no column is named 'turns.1'"):
        read(tmp_path, "q.jsonl", text, ["turns.1"])
    rows = read(tmp_path, "q.jsonl", text, ["turns.0"])
    assert [(row["id"], row["prompt"]) for row in rows] == [(1, "Write."), (2, "Sing.")]
