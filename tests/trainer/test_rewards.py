import pytest

from rljob_trainer.rewards.rules import exact_match, math_match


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
        ("C#", "C", False),
        ("C#.", "c#", True),
        ("A-", "A", False),
        ("5%", "5", False),
        ("5 %.", "5%", True),
        ("[0,1)", "(0,1]", False),
        ("[0,1).", "[0,1)", True),
        ("(A)", "A", True),
        (".NET", "net", False),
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
