import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rljob_api import InputError
from rljob_api.manifest import parse_job
from rljob_trainer.rewards.functions import RewardInput
from rljob_trainer.rewards.rules import exact_match, math_match
from rljob_trainer.rewards.scorer import RewardScorer
from rljob_trainer.types import Row
from tests.api.refusals import job
from tests.helpers import python_reward


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        (' "Music." ', "music", True),
        ("**New  York**!", "new york", True),
        ("- food", "food", True),
        ("-5.", "-5", True),
        ("5", "-5", False),
        ("(-5)", "5", False),
        (".5", "5", False),
        ("7", "007", False),
        ("C", "C++", False),
        ("food or music", "food", False),
        ("", "?", False),
    ],
)
def test_exact_match(completion, answer, right):
    assert exact_match(completion, answer) is right


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("So #### 42", "6 * 7 = 42, less 0\n#### 42", True),
        ("#### 15\n" + "Thanks for asking, and have a good day. " * 100, "15", True),
        ("#### 15\nQuestion 2: what is 3 + 4?", "15", True),
        ("#### Step 1\nIt makes 12", "12", True),
        ("She has 40 pens, in all.", "40", True),
        ("$2,500.00", "2500", True),
        ("It is 1234567", "#### 1,234,567", True),
        (r"\boxed{\frac{1}{2}}", "0.5", True),
        ("3/4", r"\frac{3}{4}", True),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        (r"\boxed{2}", r"2\sqrt{2}", False),
        ("It is 3 or 4 or 5", "4", False),
        ("It is 3 or 4 or 5", "5", True),
        (r"\boxed{3}, no: \boxed{4}", "4", True),
        (r"\boxed{3}, \boxed{4}", "3", False),
        ("#### -3", "3", False),
        ("", "0", False),
    ],
    ids=range(17),
)
def test_math(completion, answer, right):
    assert math_match(completion, answer) is right


def score(folder, rewards, *batches, conversational=False):
    """Off the main thread, as in a real run."""
    scorer = RewardScorer(parse_job(job(rewards=rewards)).spec, folder, torch.device("cpu"))
    row = Row("a.csv, line 3", [{"role": "user", "content": "Hi"}], "4", conversational, {"level": 2, "prompt": "Hi"})

    async def run():
        try:
            await scorer.start()
            return [await scorer.score(RewardInput(row, texts, [[1]] * len(texts))) for texts in batches]
        finally:
            await scorer.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "endless"),
    [
        ({"math": {"timeoutSeconds": 3}}, r"\boxed{9^{9^{9^{9}}}}"),
        ({"regex": {"pattern": "^(a+)+$|4"}}, "a" * 60 + "b"),
    ],
)
def test_an_answer_that_hangs_the_check_scores_0_is_counted_and_costs_no_worker(tmp_path, reward, endless):
    hung, after = score(tmp_path, [reward], [endless], ["4", "5"])
    assert (hung.rewards, hung.stats.summary()["reward_timeouts"]) == ([0], 1)
    assert (after.rewards, after.stats.summary()["reward_timeouts"]) == ([1, 0], 0)


def test_beside_a_check_of_the_answer_a_regex_does_not_decide_accuracy(tmp_path):
    (scores,) = score(tmp_path, [{"exactMatch": {}}, {"regex": {"pattern": r"\.$"}, "weight": 0.25}], ["4", "5."])
    assert (scores.rewards, scores.correct) == ([1, 0.25], [True, False])


def write_code(folder, source):
    (folder / "code").mkdir()
    (folder / "code" / "mine.py").write_text(source)


@pytest.mark.parametrize(("conversational", "read"), [(False, "c + p"), (True, "c[0]['content'] + p[0]['content']")])
def test_a_function_written_for_trl_works_unchanged(tmp_path, conversational, read):
    source = f"""
def f(prompts, completions, completion_ids, level, **kwargs):
    print("a print does no harm")
    return [len({read}) * n if c != completions[-1] else None for p, c, n in zip(prompts, completions, level)]
"""
    write_code(tmp_path, source)
    (scores,) = score(tmp_path, [python_reward("f"), {"exactMatch": {}}], ["abc", "4"], conversational=conversational)
    assert (scores.rewards, scores.stats.summary()["reward_by_name/python"]) == ([10, 1], 10)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1 / 0", r"ZeroDivisionError: division by zero \(mine.py, line 3\)"),
        ("time.sleep(500)", "did not return within"),
        ("os.fork(); time.sleep(5000)", "did not return within"),
        ("return [float('nan')] * 2", "returned NaN"),
        ("return [1]", "returned 1 values for 2 completions"),
        ("return ['good', 'bad']", "could not convert"),
        ("os._exit(3)", "ended with status 3"),
    ],
)
def test_a_function_that_fails_is_named_with_its_row(tmp_path, body, words):
    write_code(tmp_path, f"import os, time\ndef f(completions):\n    {body}\n")
    with pytest.raises(InputError, match=rf'a.csv, line 3: reward "mine" \(mine:f\) failed: .*{words}'):
        score(tmp_path, [python_reward("f", timeoutSeconds=2) | {"name": "mine"}], ["a", "b"])
