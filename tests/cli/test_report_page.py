"""Tries the page of `rljob report` in a real browser."""

import json
import shutil
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect

from rljob_api.manifest import parse_job
from rljob_trainer.base.disk import write_json
from tests.browser import browser_at, live_report, plotted
from tests.helpers import COLOURS, game_job, read_lines
from tools.tiny import policy_job

pytestmark = pytest.mark.slow
MARKUP = "</td></script><!--<script>document.title='run'</script><img id=x src=x onerror=alert(1)>{{ 7*7 }}\u2028"


def answer(index, correct, dataset="held-out", **fields):
    texts = {
        "row": f"/data/rows.csv, line {index}",
        "prompt": f"row {index}",
        "completion": f"{correct}",
        "answer": "a",
    }
    scores = {"correct": correct, "reward": int(bool(correct)), "rewards": {"exactMatch": int(bool(correct))}}
    return {"dataset": dataset, "index": index} | texts | scores | fields


def write_run(folder, answers_by_step, **changes):
    """Writes a run folder that has these validation answers, and whose score rises with each step."""
    (folder / "validations").mkdir(parents=True)
    write_json(folder / "job.json", {"spec": parse_job(policy_job("some/model", **changes)).spec.to_json()})
    for step, answers in answers_by_step.items():
        (folder / f"validations/step-{step}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in answers))
        scores = {"held-out": {"accuracy": step / 100, "reward": step / 100}}
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, "train": {}, "rollout": {}, "validation": scores}), file=file)
    return folder


def report_of(runner, *folders, **settings):
    assert runner.command("report", *folders, "-o", runner.folder / "report.html").status == 0
    return browser_at((runner.folder / "report.html").as_uri(), **settings)


def lists(page):
    return page.locator(".lists > details > summary:visible")


def rows_in(page, title):
    return page.locator(".lists > details", has=page.locator("summary", has_text=title)).locator(".row")


def test_each_set_lists_each_rows_share_with_an_answer_that_changed_at_any_two_steps(runner):
    def samples(*right_of_four, dataset="held-out"):
        return [answer(row, at >= 4 - right, dataset) for row, right in enumerate(right_of_four) for at in range(4)]

    failed = [answer(4, False, error="ValueError: no")]
    answers = {0: samples(0, 4, 2, 4, 0) + samples(4, dataset="other"), 2: samples(4, 4, 4, 4)}
    answers[4] = samples(1, 3, 2, 4) + failed + samples(0, dataset="other")
    with report_of(runner, write_run(runner.folder / "run", answers)) as page:
        expect(lists(page)).to_have_text(["Failed: 1", "Lost: 1", "Gained: 1", "Still wrong: 2", "All rows: 5"])
        replies = rows_in(page, "Gained").locator(".reply")
        expect(replies).to_contain_text(["Step 0: 0/4 correctFalse", "Step 4: 1/4 correctTrue"])
        expect(rows_in(page, "Lost").locator(".reply")).to_contain_text(["4/4 correctTrue", "3/4 correctFalse"])
        expect(rows_in(page, "Failed")).to_contain_text("failed: ValueError: no")
        page.get_by_label("Set", exact=True).select_option("other")
        expect(lists(page)).to_have_text(["Lost: 1", "Gained: 0", "Still wrong: 0", "All rows: 1"])
        page.get_by_label("To step").select_option("2")
        expect(lists(page)).to_have_text(["Lost: 0", "Gained: 2", "Still wrong: 0", "All rows: 4"])
        page.get_by_label("From step").select_option("")
        expect(lists(page)).to_have_text(["Wrong: 0", "All rows: 4"])


def test_the_worst_rows_are_found_on_any_scale_and_a_penalty_counts_against_a_row(runner):
    def scored(*pairs):
        return [answer(at, None, reward=a, rewards={"exactMatch": a, "rude": b}) for at, (a, b) in enumerate(pairs)]

    rewards = [{"exactMatch": {}}, {"name": "rude", "weight": -1, "regex": {"pattern": "!"}}]
    answers = {0: scored((10, 0), (5, 1), (2, 1), (10, 0)), 2: scored((10, 1), (5, 0), (2, 1), (10, 1))}
    with report_of(runner, write_run(runner.folder / "run", answers, rewards=rewards)) as page:
        expect(rows_in(page, "Still lowest").locator(".prompt")).to_contain_text(["row 2", "row 1"])
        page.get_by_label("Judged by").select_option("rude")
        expect(lists(page)).to_have_text(["Lost: 2", "Gained: 1", "Still lowest: 1", "All rows: 4"])


def test_many_long_rows_page_can_be_searched_and_fit_a_dark_phone(runner):
    def rows(correct):
        long = [answer(at, correct, completion="word " * 300 + f"Needle{at}.") for at in range(1319)]
        return [*long[:-1], answer(1318, correct, prompt="שלום עולם", completion="x" * 500)]

    run = write_run(runner.folder / ("名前" + "x" * 100), {0: rows(False), 2: rows(True)})
    with report_of(runner, run, viewport={"width": 390, "height": 800}, color_scheme="dark") as page:
        expect(rows_in(page, "Gained")).to_have_count(20)
        page.get_by_role("button", name="Next").click()
        expect(rows_in(page, "Gained").first).to_contain_text("row 20")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(13, 17, 23)"
        assert rows_in(page, "Gained").locator(".reply").first.bounding_box()["width"] > 300
        page.get_by_label("Search").first.fill("needle1317.")
        expect(lists(page).nth(1)).to_have_text("Gained: 1 of 1319")
        page.get_by_label("Search").first.fill("שלום")
        expect(rows_in(page, "Gained").locator(".text").first).to_have_css("direction", "rtl")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_each_of_twenty_runs_has_a_line_of_its_own_and_can_be_hidden(runner):
    folders = [write_run(runner.folder / f"run {at}", {0: [], at + 1: []}, seed=at) for at in range(20)]
    with report_of(runner, *folders) as page:
        lines = page.get_by_label("Validation accuracy on held-out").locator(".js-line")
        expect(lines).to_have_count(20)
        styles = lines.evaluate_all("lines => lines.map(line => line.style.stroke + line.style.strokeDasharray)")
        assert len(set(styles)) == 20
        page.get_by_label("run 0", exact=True).uncheck()
        expect(lines).to_have_count(19)
        assert plotted(page, "Validation accuracy on held-out") == [0, 2]


def test_hostile_text_stays_text_in_answers_transcripts_settings_and_plots(runner, model):
    game = game_job(model, maxSteps=2, data={"systemPrompt": MARKUP}, logging={"samples": 2})
    name = "<a id=x href='javascript:alert(1)'>$_b$ %{x}"
    played = runner(COLOURS, game, output=name)
    hostile = answer(
        0, False, prompt=MARKUP, completion=MARKUP + "\ud800", error=MARKUP, answer=[MARKUP], images=[MARKUP]
    )
    written = write_run(runner.folder / "written", {0: [hostile | {"reward": float("nan")}]})
    with report_of(runner, played.folder, written) as page:
        page.get_by_text("Validation answers of written").click()
        expect(rows_in(page, "Failed").locator(".reply .text")).to_contain_text(MARKUP)
        page.locator(".answers > summary").first.click()
        page.get_by_label("Search").first.fill("onerror")
        transcript = page.locator(".transcript:visible").first
        transcript.get_by_text("All 6 messages").click()
        assert transcript.locator("small").all_inner_texts() == ["system", *["user", "assistant"] * 2, "user"]
        assert MARKUP in transcript.text_content()
        page.locator(".samples > summary").first.click()
        expect(page.locator(".samples .row:visible")).to_have_count(4)
        plot = page.get_by_label("Training reward", exact=True).locator(".plot")
        plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 0}])")
        expect(plot.locator(".hovertext .name")).to_contain_text(name[:30])
        assert "onerror" in page.locator(".settings").inner_text()
        assert (page.title(), page.locator("#x, a[href], img").count()) == (f"rljob: {name}, written", 0)


def test_a_live_report_waits_for_a_run_follows_it_and_keeps_what_the_reader_chose(runner, model):
    with live_report(runner.folder / "out") as address, browser_at(address) as page:
        expect(page.get_by_role("status")).to_contain_text("not the folder of a run that has started")
        runner(policy_job(model, maxSteps=4, data={"promptTemplate": MARKUP + " {prompt}"}))
        expect(page.locator("#summary")).to_contain_text("MaxStepsReached")
        expect(page.get_by_role("status")).to_be_hidden()
        page.get_by_label("To step").select_option("2")
        expect(page.locator(".reply:visible").nth(1)).to_contain_text("Step 2")

        runner(policy_job(model, maxSteps=6, data={"promptTemplate": MARKUP + " {prompt}"}))
        expect(page.locator("#summary")).to_contain_text("The job ended at step 6. It resumed from step 4.")
        assert plotted(page, "Training reward") == [1, 2, 3, 4, 5, 6]
        expect(page.get_by_label("To step")).to_have_value("2")
        page.get_by_label("To step").select_option("6")
        expect(page.locator(".reply:visible").nth(1)).to_contain_text("Step 6")
        assert MARKUP.replace("{{", "{").replace("}}", "}")[:60] in page.locator(".prompt:visible").first.text_content()

        server = urlsplit(address)
        assert server.hostname == "127.0.0.1"
        for path in ("/", "/state?after=", f"{server.path}../job.json", f"{server.path}answers/0/../../job.json"):
            assert requests.get(f"http://{server.netloc}{path}", timeout=60).status_code == 404
        shutil.rmtree(runner.folder / "out")
        expect(page.get_by_role("status")).to_be_visible()
        assert plotted(page, "Training reward") == [1, 2, 3, 4, 5, 6]


def test_a_validation_that_ended_early_is_marked_wherever_it_is_shown(runner):
    answers = {
        0: [answer(at, False) for at in range(4)],
        2: [answer(0, False)],
        4: [answer(0, False), answer(3, False)],
    }
    run = write_run(runner.folder / "run", answers)
    lines = read_lines(run / "metrics.jsonl")
    for line in lines[1:]:
        line["validation"]["held-out"] |= {"rows": line["step"] // 2, "rows_unmeasured": 4 - line["step"] // 2}
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with report_of(runner, run) as page:
        expect(page.locator("#summary")).to_contain_text("accuracy 0.000 → 0.040 (on 2 of 4 rows)")
        plot = page.get_by_label("Validation accuracy on held-out").locator(".plot")
        assert plot.evaluate("plot => plot.data[0].marker.symbol") == ["circle", "circle-open", "circle-open"]
        page.get_by_label("From step").select_option(label="2 (1 of 4 rows)")
        expected = ["Not measured at the earlier step: 1", "Lost: 0", "Gained: 0", "Still wrong: 1", "All rows: 2"]
        expect(lists(page)).to_have_text(expected)
