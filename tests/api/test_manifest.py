import json

import pytest

from rljob_api import InputError, Report, RLJob, RLSweep
from rljob_api.manifest import parse, parse_job, read_manifest, to_yaml
from rljob_api.redact import redact
from rljob_api.status import Validated
from tests.api.refusals import ACCEPTED, REFUSED, job
from tools.generate import generated


def read(document):
    return parse({"RLJob": RLJob, "RLSweep": RLSweep}[document["kind"]], document)


@pytest.mark.parametrize("case", REFUSED)
def test_is_refused_with_its_cause(case):
    document, words = REFUSED[case]
    with pytest.raises(InputError, match=words):
        read(document)


@pytest.mark.parametrize("case", ACCEPTED)
def test_is_accepted(case):
    assert read(ACCEPTED[case]).kind == ACCEPTED[case]["kind"]


def test_generated_files_are_not_stale():
    assert [path.name for path, text in generated().items() if path.read_text() != text] == [], "run make generate"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_manifest_reads_as_people_save_it(tmp_path, encoding):
    text = to_yaml({"kind": "Secret"}, job(data={"systemPrompt": "Café"})).replace("0.002", "1e-6")
    (tmp_path / "a.yaml").write_text(f"---\n{text}---\n", encoding=encoding, newline="\r\n")
    (read,) = read_manifest(tmp_path / "a.yaml").jobs
    assert (read.spec.optimizer.learning_rate, read.spec.data.system_prompt) == (1e-6, "Café")


def test_settings_are_yaml_and_reach_into_lists(tmp_path):
    (tmp_path / "a.yaml").write_text(to_yaml(job(stop={"metric": "reward", "threshold": 1})))
    settings = [
        "spec.rewards[0].weight=2",
        "spec.model.lora={rank: 4}",
        "spec.stop=null",
        "spec.optimizer.learningRate=3e-6",
    ]
    spec = read_manifest(tmp_path / "a.yaml", settings).jobs[0].spec
    assert (spec.rewards[0].weight, spec.model.lora.rank, spec.stop, spec.optimizer.learning_rate) == (2, 4, None, 3e-6)
    with pytest.raises(InputError, match="has no place spec.rewards.3.weight"):
        read_manifest(tmp_path / "a.yaml", ["spec.rewards.3.weight=1"])
    with pytest.raises(InputError, match=r"spec.maxStep: unknown field \(did you mean maxSteps"):
        read_manifest(tmp_path / "a.yaml", ["spec.maxStep=1"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\na: 2\n", "duplicate key"),
        ("a: [1\n", "line 1"),
        ("", "no document with kind: RLJob"),
        ("a: &a [*a]\n", "nested more than"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)),
            "more than 200000",
        ),
        ("kind: ConfigMap\nmetadata: {name: a}\ndata: {../b: c}\n", "plain file names"),
    ],
    ids=range(6),
)
def test_a_broken_file_names_its_fault(tmp_path, text, words):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_manifest(tmp_path / "a.yaml")


def test_a_termination_message_always_fits():
    metrics = {f"{n}".rjust(40, "s"): {f"metric_number_{m}": 1 / 3 for m in range(5)} for n in range(8)}
    validation = Validated(step=9, metrics=metrics, value=0.5)
    report = Report(reason="Error", message="\U0001f600\x01" * 9000, step=9, validation=validation, metrics=metrics)
    text = report.to_termination_message()
    assert len(text.encode()) <= 4096
    assert (json.loads(text)["reason"], json.loads(text)["validation"]["value"]) == ("Error", 0.5)


def test_secrets_are_removed_from_messages(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-value")
    text = "made-up-value at https://me:word@example.com/a.csv?signature=abc, line 3"
    assert redact(text) == "*** at https://example.com/a.csv, line 3"


@pytest.mark.parametrize(
    "address",
    [
        "https://SECRET@example.com:8/a.csv",
        "https://me:SECRET@SECRET@example.com:8/a.csv",
        "https://me:SECRET/SECRET?SECRET@example.com:8/a.csv",
        "https://me:SECRET'SECRET@example.com:8/a.csv",
        "https://example.com:8/a.csv?SECRET",
        "https://example.com:8/a.csv?a=SECRET,SECRET&b=me@SECRET/SECRET",
        "https://example.com:8/a.csv#SECRET",
    ],
)
def test_of_an_address_only_scheme_host_and_path_are_kept(address):
    assert redact(f"url='{address}'.") == "url='https://example.com:8/a.csv'."


@pytest.mark.parametrize(
    "address", ["hf://datasets/a/b@v1/c.csv", "http://[::1]:80/a@b", "file:///a/b@c", "s3://a/*.csv"]
)
def test_an_address_without_secrets_stays_as_it_is(address):
    assert redact(address) == address


def test_a_template_is_taken_up_to_its_stated_depth_and_size():
    def nested(depth):
        return {"a": nested(depth - 1)} if depth else 1

    assert parse_job(job(trainer={"template": nested(32)}, generation={"template": {"a": "x" * 260_000}}))
    with pytest.raises(InputError, match="spec.trainer.template: it may be nested at most 32 deep"):
        parse_job(job(trainer={"template": nested(33)}))
    with pytest.raises(InputError, match="spec.generation.template: it may have at most 256 KiB"):
        parse_job(job(generation={"template": {"a": "x" * 263_000}}))
