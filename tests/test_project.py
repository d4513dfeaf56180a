"""Tests the files around the code: the alerts, the workflow, the chart, the manual, the wheel and the demo."""

import json
import re
import shlex
import signal
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import psutil
import pytest

from rljob_api.manifest import read_documents
from rljob_cli.report.page import SCRIPTS
from tools import sizing
from tools.programs import ROOT, program
from tools.tiny import policy_job

HANG_SECONDS = 600  # This limit only ends a test that hangs. It says nothing about speed.


def test_every_alert_fires_when_it_should_and_has_a_runbook_entry():
    subprocess.run([program("promtool"), "test", "rules", ROOT / "tests/alerts_test.yaml"], check=True)
    (rules,), (tests,) = (
        read_documents(ROOT / "charts/rljob/files/alerts.yaml"),
        read_documents(ROOT / "tests/alerts_test.yaml"),
    )
    alerts = {rule["alert"] for rule in rules["groups"][0]["rules"]}
    assert alerts == {test["alert_rule_test"][0]["alertname"] for test in tests["tests"]}
    assert alerts == set(re.findall(r"`(RLJob\w+)`", (ROOT / "docs/troubleshooting.md").read_text()))


def test_the_workflow_and_the_chart_pass_their_linters():
    subprocess.run([program("actionlint"), ROOT / ".github/workflows/ci.yaml"], check=True)
    subprocess.run([program("helm"), "lint", "--strict", ROOT / "charts/rljob"], check=True)
    typo = subprocess.run(
        [program("helm"), "template", ROOT / "charts/rljob", "--set", "operator.imag=x"], capture_output=True, text=True
    )
    assert (typo.returncode, "imag" in typo.stderr) == (1, True)


@pytest.mark.parametrize("board", sorted(ROOT.glob("charts/rljob/dashboards/*.json")), ids=lambda path: path.stem)
def test_every_panel_and_row_has_an_id_of_its_own(board):
    ids = [panel["id"] for panel in json.loads(board.read_text())["panels"]]
    assert ids == list(range(1, len(ids) + 1))


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / (path or page.name)
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_links_in_the_manual_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https:)([^)]+)", page.read_text())]
    assert len(links) > 20
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_the_readme_shows_the_example_that_it_applies():
    (shown,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert (ROOT / "examples/gsm8k.yaml").read_text().endswith(shown)


@pytest.mark.slow
def test_the_wheel_has_every_module_and_the_files_that_are_none(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {f"rljob_cli/report/{name}" for name in ("page.html", "summary.html", "page.css", *SCRIPTS)} <= set(names)
    modules = {path.relative_to(package.parent) for package in ROOT.glob("*/rljob_*") for path in package.rglob("*.py")}
    assert set(map(str, modules)) <= set(names)


@pytest.mark.slow
def test_the_images_packages_leave_vllms_boto3_with_a_botocore_that_it_accepts(tmp_path):
    """vLLM's base image has the newest boto3. Of rljob's dependencies, only s3fs limits the version of botocore."""

    def uv(*arguments):
        subprocess.run([Path(sys.executable).with_name("uv"), *arguments, "--quiet"], check=True, cwd=tmp_path)

    (command,) = re.findall(
        r"RUN (uv pip install .*--requirements .*)", (ROOT / "trainer_image/Dockerfile").read_text()
    )
    words = shlex.split(command)[3:]
    named = [word for before, word in zip(["", *words], words, strict=False) if "--" not in (before[:2], word[:2])]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    uv("venv", "--python", sys.executable)
    uv("pip", "install", "--python", ".venv", "boto3")
    uv("pip", "install", "--python", ".venv", *(each for each in extras["trainer"] if each.startswith("s3fs")), *named)
    uv("pip", "check", "--python", ".venv")


def test_the_scaling_page_shows_what_the_plan_says():
    assert sizing.table() in (ROOT / "docs/scaling.md").read_text()


@pytest.mark.slow
def test_the_demo_leaves_no_process_behind_after_ctrl_c(runner, model):
    manifest = runner.write(policy_job(model, maxSteps=100000))
    command = [sys.executable, "-m", "tools.demo", manifest]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as demo:
        try:
            assert any(line.startswith("Running") for line in demo.stderr)
            children = psutil.Process(demo.pid).children(recursive=True)
            names = {child.name() for child in children}
        finally:
            demo.send_signal(signal.SIGINT)
        demo.communicate(timeout=HANG_SECONDS)
    assert names >= {"etcd", "prometheus", "rljob-operator", "rljob-trainer"}
    assert psutil.wait_procs(children, timeout=HANG_SECONDS)[1] == []
