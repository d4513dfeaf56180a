"""The report, in a real browser."""

import pytest
from playwright.sync_api import sync_playwright

from rljob_cli.comparison import by_row, views
from tests.helpers import COLOURS, game_job
from tools.programs import program
from tools.tiny import policy_job

MARKUP = "</td><script>document.title='run'</script><b id=x>{{ 7*7 }}"


def answer(index, correct, **rewards):
    texts = {"prompt": f"row {index}", "completion": "", "answer": None}
    return {"dataset": "a", "index": index, "correct": correct, "reward": 0, "rewards": rewards} | texts


def test_rows_are_listed_as_lost_gained_or_still_wrong_by_each_term():
    first = by_row([answer(0, True, form=0), answer(1, False, form=1), answer(2, False, form=None)])
    best = by_row([answer(0, False, form=1), answer(1, True, form=1), answer(2, False, form=0.5)])
    listed = {
        view.name: {rows.title: [after.answer["index"] for _, after in rows.shown] for rows in view.lists}
        for view in views(first, best)
    }
    assert listed == {
        "Overall": {"Lost": [0], "Gained": [1], "Still below 1": [2]},
        "form": {"Lost": [], "Gained": [0], "Still below 1": [2]},
    }


@pytest.mark.slow
def test_a_report_compares_runs_filters_answers_by_term_and_keeps_them_as_text(runner, model):
    rewards = [
        {"exactMatch": {}},
        {"name": "letter", "weight": 0, "regex": {"pattern": "^[a-d]$|^<|say|now|it|please"}},
    ]
    settings = {"rewards": rewards, "logging": {"samples": 1}, "data": {"promptTemplate": MARKUP + " {prompt}"}}
    trained = runner(policy_job(model, maxSteps=6, **settings), output="a")
    runner.command("eval", runner.folder / "job.yaml", "--output", runner.folder / "$_b$")
    file = runner.folder / "report.html"
    game = runner(COLOURS, game_job(model, maxSteps=1, data={"systemPrompt": MARKUP}), output="game")
    assert runner.command("report", game.folder, "-o", runner.folder / "game.html").status == 0
    assert runner.command("report", runner.folder / "a", runner.folder / "$_b$", "-o", file).status == 0
    pairs = list(zip(trained.answers(0), trained.answers(trained.result["best"]["step"]), strict=True))

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(file.as_uri())
        assert page.title() == "rljob: a, $_b$"
        assert page.locator("script, #x").count() == 0
        assert all(image.evaluate("image => image.naturalWidth") for image in page.locator("img").all())
        assert page.locator("img").count() == 12

        answers, of_eval = page.locator(".answers").all()
        shown = {}
        for label, term in (("letter", "letter"), ("Overall", "exactMatch")):
            answers.get_by_label(label).check()
            changes = [after["rewards"][term] - before["rewards"][term] for before, after in pairs]
            shown[label] = answers.locator("summary:visible").all_inner_texts()[:2]
            assert shown[label] == [f"Lost: {changes.count(-1)}", f"Gained: {changes.count(1)}"]
        assert shown["letter"] != shown["Overall"]
        assert answers.locator("td:visible").first.inner_text().startswith(MARKUP)
        wrong = sum(not before["correct"] for before, _ in pairs)
        assert of_eval.locator("summary:visible").all_inner_texts() == [f"Below 1: {wrong}"]

        page.goto((runner.folder / "game.html").as_uri())
        transcript = page.locator(".transcript:visible").first
        transcript.get_by_text("All 6 messages").click()
        assert transcript.locator("small").all_inner_texts() == ["system", *["user", "assistant"] * 2, "user"]
        assert MARKUP in transcript.inner_text()
        assert (page.locator("script, #x").count(), page.get_by_alt_text("Turns an episode").count()) == (0, 1)
    assert runner.command("report", runner.folder).status == 2
