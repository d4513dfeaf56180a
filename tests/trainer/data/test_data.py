import gzip
import json
import os
import socket
import subprocess
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from rljob_api.errors import InputError, JobError
from rljob_api.inputs import Columns, Data, Source
from rljob_cli.data import rows_of, source_of
from rljob_trainer.data.rows import read_with_columns, to_row
from tests.helpers import RLJOB

ROWS = [("Café, or tea?", "007"), ("Two\nlines", "NA"), ('A "quote"', "null"), ("Sum", "18")]
CSV = 'question,answer\n"Café, or tea?",007\n"Two\nlines",NA\n"A ""quote""",null\nSum,18\n'
OBJECTS = [{"question": question, "answer": 18 if answer == "18" else answer} for question, answer in ROWS]
JSONL = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def read(uri, *columns):
    return list(rows_of(source_of(str(uri), list(columns))))


def read_content(folder, name, content, *columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder / name, *columns)


EXPECTED = [{"prompt": [user(question)], "answer": answer} for question, answer in ROWS]
SAVED = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": CSV.replace('",', '"\t').replace("n,a", "n\ta").replace("m,1", "m\t1").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + CSV.replace('",', '";').replace("n,a", "n;a").replace("m,1", "m;1"),
    "title.csv": "My questions, all of them\n,\n\n" + CSV.replace("Sum", "\n,\nSum"),
    "names.csv": CSV.replace("question,answer", " Problem , SOLUTION ,"),
    "big-endian.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": JSONL,
    "blank.jsonl": ("\n" + JSONL.replace("}\n", "}\r\n \r\n").replace("18", "18.0")).encode("utf-16"),
    "lines.json": JSONL,
    "shots.jsonl": JSONL.replace('{"q', '{"examples": [{"question": "a", "answer": "b"}], "q'),
    "array.json": json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": OBJECTS}),
    "pretty.jsonl": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert read_content(tmp_path, name, SAVED[name]) == EXPECTED


def test_verls_parquet_files_read_as_they_are_through_a_glob(tmp_path):
    for at, (question, answer) in enumerate(ROWS):
        row = {"prompt": [user(question)], "reward_model": {"ground_truth": answer}, "extra_info": {"answer": "long"}}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / f"part-{at}.parquet")
    assert read(tmp_path / "part-*.parquet") == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", ["é", "naïve – “quoted” €5", "Größe ÷ 2", "¿Qué año?", "It’s", "×", "SÃO PAULO"])
@pytest.mark.parametrize("rows_before", [0, 5000])
def test_a_single_row_with_accents_opens_wherever_it_is(tmp_path, encoding, text, rows_before):
    content = "question,answer\n" + "plain,a\n" * rows_before + f"{text},b\n"
    assert read_content(tmp_path, "a.csv", content.encode(encoding))[-1]["prompt"] == [user(text)]


@pytest.mark.parametrize(
    "text",
    [
        "What is 6 × 7?",
        "Tom has\xa05 apples – and ½ a pear.",
        "Qual è la città più bella?",
        "Où est la fenêtre ? Le garçon est déjà là.",
        "A população de São Paulo é a maior do país?",
    ],
)
def test_an_ordinary_file_in_windows_1252_is_not_taken_for_another_code_page(tmp_path, text):
    content = f'question,answer\n"{text}",b\n'.encode("cp1252")
    assert read_content(tmp_path, "a.csv", content)[0]["prompt"] == [user(text)]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сколько стоит хлеб?"),
        ("koi8-r", "Сколько стоит хлеб?"),
        ("mac-roman", "Janet’s ducks lay 16 eggs per day."),
        ("mac-roman", "Who wrote Les Misérables?"),
        ("cp850", "Wie groß ist die Fläche?"),
        ("cp1250", "Który król założył to miasto?"),
        ("cp1253", "Πόσο κάνει το ψωμί;"),
        ("cp1254", "Aşağıdaki sayıların toplamı kaçtır?"),
        ("cp932", "東京はどこですか"),
        ("gbk", "你好世界"),
    ],
)
@pytest.mark.parametrize("rows_before", [0, 5000])
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_file_in_another_code_page_is_refused(tmp_path, encoding, text, rows_before, name):
    questions = ["plain"] * rows_before + [text]
    as_csv = "question\n" + "\n".join(questions)
    as_json = json.dumps([{"question": question} for question in questions], ensure_ascii=False)
    with pytest.raises(InputError, match=f"{name} is not .* Save it as UTF-8"):
        read_content(tmp_path, name, (as_csv if name == "a.csv" else as_json).encode(encoding))


def test_a_file_whose_start_is_all_ascii_is_utf_8(tmp_path, monkeypatch):
    monkeypatch.setattr("rljob_api.text.SAMPLE_BYTES", 1000)
    content = "question,answer\n" + "plain,a\n" * 200 + "Café,b\n"
    assert read_content(tmp_path, "a.csv", content)[-1]["prompt"] == [user("Café")]
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_content(tmp_path, "a.csv", content.encode("cp1252"))


def test_a_character_that_the_sample_of_a_file_cuts_in_half_is_still_utf_8(tmp_path, monkeypatch):
    for size in range(1000, 1003):
        monkeypatch.setattr("rljob_api.text.SAMPLE_BYTES", size)
        assert read_content(tmp_path, "a.csv", f"question,answer\n{'語' * 500},b\n")[0]["prompt"] == [user("語" * 500)]


BROKEN = {
    "empty.csv": ("question,answer\n", "has no rows"),
    "hole.csv": ('question,answer\n"a\nb",1\nc,\n', 'hole.csv, line 4: column "answer" is empty'),
    "two.csv": ("question,problem,answer\na,b,c\n", '"question" and "problem" could both be the prompt'),
    "twice.csv": ("question,answer,answer\na,b,c\n", 'two columns are named "answer"'),
    "unknown.csv": ("x,y\na,b\n", "The columns are: x, y"),
    "comma.csv": ("question,answer\na, b,c\n", "line 2: the row has more cells"),
    "quote.csv": ('question,answer\n"a,b\nc,d\n', "line 2: unexpected end of data"),
    "cut.jsonl": (JSONL[:-4], "line 4: not valid JSON"),
    "cut.json": (json.dumps(OBJECTS)[:-4], "row 4: not valid JSON"),
    "lost.jsonl": (JSONL + '{"question": "a"}', "line 5: no column has a usual name for the answer"),
    "leak.jsonl": (json.dumps({"messages": [user("a"), assistant("b")]}), "ends with the assistant's turn"),
    "half.jsonl": ('{"question": "\\ud83d"}', "half of a character"),
    "deep.jsonl": ('{"a": ' + "[" * 100000 + "]" * 100000 + "}", "nested at most 64"),
    "deep.json": ('[{"a": ' + "[" * 100000, "nested at most 64"),
    "long.jsonl": ('{"question": "' + "a" * 17_000_000 + '"}', "at most 16,777,216 characters"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-9], "cannot be read"),
    "cut.parquet": (b"PAR1abc", "not a whole Parquet file"),
    "stray.jsonl": (JSONL.encode() + b'{"question": "caf\xe9", "answer": "a"}\n', "UTF-8"),
    "stray.csv": (CSV.encode() + b"caf\xe9,a\n", "line 2 is UTF-8, but"),
    "stray.json": (json.dumps(OBJECTS, ensure_ascii=False).encode().replace(b"Sum", b"S\xfcm"), "UTF-8"),
    "nul.csv": (CSV.replace("Sum", "Sum\0"), "has NUL characters"),
    "book.xlsx": (b"PK\x03\x04", "save it as CSV"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(tmp_path, name):
    content, words = BROKEN[name]
    with pytest.raises(InputError, match=words):
        read_content(tmp_path, name, content)


HISTORY = [user("Hi"), assistant("Hello"), user("Why?")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": "Good", "rejected": "Bad"},
        {"prompt": HISTORY, "chosen": [assistant("Good")], "rejected": assistant("Bad")},
        {"chosen": [*HISTORY, assistant("Good")], "rejected": [*HISTORY, assistant("Bad")]},
        {
            "prompt": "Hi",
            "chosen": [*HISTORY, assistant("Good")],
            "rejected": [*HISTORY, assistant("Bad")],
            "messages": [],
        },
        {
            key: f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant: {text}"
            for key, text in (("chosen", "Good"), ("rejected", "Bad"))
        },
        {
            "context": HISTORY,
            "completions": [
                {"rank": 1, "completion": [assistant("Bad")]},
                {"rank": 0, "completion": [assistant("Good")]},
            ],
        },
    ],
)
def test_every_shape_of_preference_is_the_same_pair(tmp_path, row):
    assert read_content(tmp_path, "a.jsonl", json.dumps(row)) == [
        {"prompt": HISTORY, "chosen": "Good", "rejected": "Bad"}
    ]


def test_ranked_completions_make_every_pair_but_ties(tmp_path):
    row = {
        "context": "Hi",
        "completions": [{"rank": rank, "completion": text} for rank, text in ((2, "c"), (0, "a"), (2, "d"), (1, "b"))],
    }
    assert [each["chosen"] + each["rejected"] for each in read_content(tmp_path, "a.jsonl", json.dumps(row))] == [
        "ab",
        "ac",
        "ad",
        "bc",
        "bd",
    ]


def test_a_template_replaces_columns_and_evaluates_nothing_else(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"Question": "{answer} $(HOME)\n{{ 7*7 }}", "answer": "secret"}))
    source = Source(uri=str(tmp_path / "a.jsonl"))
    data = Data(
        train=source,
        promptTemplate=r'{question} {{ x }} {"k": 1} {0.__class__} \boxed{answer} \frac{a}{b}',
        systemPrompt="S",
    )
    system, prompt = to_row(next(read_with_columns(source, data)), data, needs_answer=True).prompt
    assert system == {"role": "system", "content": "S"}
    assert prompt == user("{answer} $(HOME)\n{{ 7*7 }}" + r' {{ x }} {"k": 1} {0.__class__} \boxed{answer} \frac{a}{b}')


@pytest.fixture
def closed():
    """A loopback address that refuses connections. Its port stays bound, so that no other server can take it."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_data_comes_from_a_web_server(web_folder, closed):
    folder, address = web_folder
    (folder / "a.csv").write_text(CSV)
    assert read(f"{address}/a.csv?signature=abc") == EXPECTED
    with pytest.raises(InputError, match=r"/b.csv: no such file"):
        read(f"{address}/b.csv?signature=abc")
    with pytest.raises(JobError, match="a.csv cannot be fetched"):
        read(f"http://{closed}/a.csv")


def test_a_web_server_is_reached_through_the_proxy_that_the_variables_name(web_folder, closed, monkeypatch):
    """A client asks a proxy for the whole URL, which this test's server treats as a file's path."""
    folder, proxy = web_folder
    (folder / "http:" / closed).mkdir(parents=True)
    (folder / "http:" / closed / "a.csv").write_text(CSV)
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "")
    assert read(f"http://{closed}/a.csv") == EXPECTED


@pytest.mark.parametrize(("status", "raised"), [(401, InputError), (403, InputError), (503, JobError)])
def test_a_data_set_that_the_hub_refuses_is_final_and_its_outage_is_not(monkeypatch, status, raised):
    def answer(*_, **__):
        response = SimpleNamespace(status_code=status, headers={}, request=None)
        raise HfHubHTTPError(f"{status} for the data set", response=response)

    monkeypatch.setattr(HfApi, "repo_info", answer)
    with pytest.raises(JobError, match=f"cannot be fetched: {status}") as caught:
        read(f"hf://datasets/some/set-{status}/a.csv")
    assert caught.type is raised


@pytest.mark.slow
def test_data_comes_from_a_real_s3_server(s3):
    store, variables = s3
    store.pipe({"bucket/a.jsonl.gz": gzip.compress(JSONL.encode()), "bucket/b.jsonl.gz": gzip.compress(JSONL.encode())})

    def fetch(**changes):
        command = [RLJOB, "data", "s3://bucket/*.jsonl.gz"]
        return subprocess.run(command, env=os.environ | variables | changes, capture_output=True, text=True)

    assert [json.loads(line) for line in fetch().stdout.splitlines()] == EXPECTED * 2
    assert fetch(AWS_SECRET_ACCESS_KEY="another-secret").returncode == 2


def row_of(tmp_path, values, **columns):
    (tmp_path / "a.jsonl").write_text(json.dumps(values))
    source = Source(uri=str(tmp_path / "a.jsonl"), columns=Columns(**columns))
    return to_row(next(read_with_columns(source)), Data(system_prompt="Be brief."), needs_answer=True)


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": "Hi there"}],
        [{"type": "text", "text": "Hi ", "value": None}, {"type": "input_text", "text": "there"}],
        ["Hi ", {"text": "there"}],
        {"type": "text", "content": "Hi there"},
    ],
)
def test_content_parts_are_read(tmp_path, content):
    row = row_of(tmp_path, {"messages": [{"role": "user", "content": content}], "answer": "a"})
    assert row.prompt_text == "Hi there"


@pytest.mark.parametrize("role", ["User", "HUMAN", " human ", "user\n"])
def test_a_role_is_read_in_any_letter_case_and_without_its_spaces(tmp_path, role):
    row = row_of(tmp_path, {"messages": [{"role": role, "content": "Hi"}], "answer": "a"})
    assert row.prompt[-1] == user("Hi")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([{"type": "text", "text": "Hi"}, {"type": "audio_url", "value": "a.wav"}], "part of type audio_url"),
        ([{"type": "text", "body": "Hi"}], "part with no text"),
        ([7], "part of type int"),
        ([], "role and text content"),
    ],
)
def test_a_content_part_that_is_not_understood_is_an_error(tmp_path, content, words):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{words}"):
        row_of(tmp_path, {"messages": [{"role": "user", "content": content}], "answer": "a"})


@pytest.mark.parametrize(
    "listed",
    [
        {"answer": ["Lisbon", "Lisboa", ""]},
        {"golden_answers": ["Lisbon", "Lisboa"]},
        {"Answers": "['Lisbon', 'Lisboa']"},
        {"answers": "['Lisbon'\n 'Lisboa']"},
        {"answers": '["Lisbon",\xa0"Lisboa"]'},
        {"answers": {"text": ["Lisbon", "Lisboa", "Lisbon"], "answer_start": [1, 9, 1]}},
        {"answer": {"value": "Lisbon", "aliases": ["Lisboa"]}},
        {"reward_model": {"ground_truth": {"target": ["Lisbon", "Lisboa"]}}},
    ],
)
def test_a_list_of_answers_holds_aliases(tmp_path, listed):
    assert row_of(tmp_path, {"question": "Capital?"} | listed).answers == ["Lisbon", "Lisboa"]


@pytest.mark.parametrize("answer", [[2, 5, 9], [["a"], ["b"]], {"city": "Lisbon"}, [], [" "]])
def test_a_list_that_is_no_list_of_aliases_is_refused(tmp_path, answer):
    with pytest.raises(InputError, match='line 1: column "answer" (must hold one answer|is empty)'):
        row_of(tmp_path, {"question": "Which?", "answer": answer})


def test_a_broken_list_of_aliases_is_refused(tmp_path):
    with pytest.raises(InputError, match='column "answers" starts like a list'):
        row_of(tmp_path, {"question": "Which?", "answers": "['Lisbon', 'Lisb"})


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_a_row_may_have_its_own_system_prompt_and_tools(tmp_path, spell):
    values = {"prompt": "Hi", "answer": "a", "Persona": "Be kind.", "functions": spell([{"name": "f", "other": None}])}
    row = row_of(tmp_path, values, system="persona", tools="functions")
    assert row.prompt[0] == {"role": "system", "content": "Be kind."}
    assert row.tools == [{"type": "function", "function": {"name": "f"}}]
    assert row_of(tmp_path, values | {"Persona": ""}, system="persona").prompt[0]["content"] == "Be brief."
