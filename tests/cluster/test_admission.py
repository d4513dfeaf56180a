"""These tests check what the API server itself accepts and refuses."""

import re

import pytest

from rljob_api.manifest import read_documents
from rljob_cli.main import main
from tests.api.refusals import ACCEPTED, REFUSED, job
from tests.cluster.space import idle_job
from tools.cluster.cluster import SYSTEM, CommandFailed
from tools.programs import ROOT
from tools.tiny import patched

DRY = ("--dry-run=server",)


@pytest.mark.parametrize("case", REFUSED)
def test_is_refused_with_its_cause(cluster, case):
    document, words = REFUSED[case]
    with pytest.raises(CommandFailed, match=words):
        cluster.apply("default", document, flags=DRY)


@pytest.mark.parametrize("case", ACCEPTED)
def test_is_accepted(cluster, case):
    assert "created" in cluster.apply("default", ACCEPTED[case], flags=DRY)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_every_example_and_all_that_it_renders_to_is_accepted(space, example, tmp_path, capsys):
    assert ".rljob.dev/" in space.kubectl("apply", "-f", example, *DRY)
    assert (
        main(["render", str(example), "--set", "metadata.labels=null", "--set", f"metadata.namespace={space.name}"])
        == 0
    )
    (tmp_path / "objects.yaml").write_text(capsys.readouterr().out)
    kind = "rljob.rljob.dev" if example.name == "sweep.yaml" else "job.batch"
    assert kind in space.kubectl("apply", "-f", tmp_path / "objects.yaml", "--warnings-as-errors", *DRY)


def test_every_example_in_the_manual_is_accepted(cluster, tmp_path):
    """A fragment that starts at `spec:` replaces those fields of a small job."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [block for page in pages for block in re.findall(r"```yaml\n(.*?\n)```", page.read_text(), re.DOTALL)]
    assert len(blocks) > 5
    for block in blocks:
        (tmp_path / "block.yaml").write_text(block)
        whole = [each if "kind" in each else job(maxSteps=500) for each in read_documents(tmp_path / "block.yaml")]
        for document, given in zip(whole, read_documents(tmp_path / "block.yaml"), strict=True):
            if "kind" not in given:
                is_offline = given["spec"].keys() & {"sft", "dpo"}
                document["spec"] = patched(document["spec"], {"grpo": None, "rewards": None} if is_offline else {})
                document["spec"] |= given["spec"]
        assert "created" in cluster.apply("default", *whole, flags=DRY), block


def test_only_the_editable_fields_can_be_edited(space):
    document = idle_job(suspend=True)
    space.apply(document)
    space.edit(maxSteps=9, stop={"metric": "reward", "threshold": 2}, generation={"replicas": 3}, backoffLimit=1)
    space.edit(trainer={"gpus": 2}, generation={"args": ["-O0"]}, checkpoint={"keepLast": 9}, logging={"samples": 1})
    space.edit(optimizer={"learningRate": 1, "schedule": "cosine"}, validation={"everySteps": 3})
    frozen = {
        "seed": {"seed": 1},
        "model": {"model": {"lora": {}}},
        "atStart": {"validation": {"atStart": False}},
        "temperature": {"validation": {"temperature": 1}},
        "storage": {"storage": {"deleteWithJob": True}},
        "resumeFrom": {"resumeFrom": {"job": "other"}},
    }
    for field, patch in frozen.items():
        with pytest.raises(CommandFailed, match=f"{field} cannot be edited"):
            space.edit(**patch)


def test_kubectl_explains_the_fields(cluster):
    assert "Reaching it exactly counts" in cluster.kubectl("explain", "rljob.spec.stop.threshold")


@pytest.mark.parametrize(
    "right",
    ["get secrets", "list secrets", "watch secrets", "create pods --subresource=exec", "delete pvc", "patch rlsweeps"],
)
def test_the_operator_lacks_rights_that_it_does_not_need(cluster, right):
    account = f"--as=system:serviceaccount:{SYSTEM}:rljob-operator"
    assert cluster.kubectl("auth", "can-i", "create", "secrets", account) == "yes\n"
    with pytest.raises(CommandFailed):
        cluster.kubectl("auth", "can-i", *right.split(), account)
