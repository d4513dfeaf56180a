"""What a judge is asked, and what its reply says."""

import re

from rljob_trainer.rewards.extraction import after_thinking

# What chat templates mark turns with. A server turns these into control tokens, even inside a message.
_CONTROL = (
    r"<[|｜]",
    r"<\w{1,32}[|｜]>",
    r"<</?SYS>>",
    r"\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]+|gMASK)\]",
    r"</?(?:s|bos|eos|end|pad|system|user|assistant|(?:start|end)_of_\w{1,16})>",
)
_TAG = re.compile(r"</?([A-Za-z][\w-]*)[^<>]*>")
_FENCE = re.compile(r"```|~~~|\"\"\"|'''")

_NUMBER = r"(?P<score>-?(?:\d+(?:\.\d+)?|\.\d+))(?![\d%]|[.,]\d|[-–]\d| (?:to|or) \d)"
_SCALE = r"(?: ?(?:/|out of) ?(?P<scale>\d+(?:\.\d+)?))?"
_WORD = r"(?P<word>yes|no|true|false|correct|incorrect|pass|fail)\b"
_VERDICT = rf"(?:{_NUMBER}{_SCALE}|{_WORD})"
_LABEL = r"\b(?:score|rating|grade|verdict|result)(?:[*\"']{0,3} ?[:=>\]]| is\b| of\b)[\s*\"'\[:]{0,8}"
_ALONE = re.compile(rf"[\W_]{{0,8}}?{_VERDICT}[\W_]{{0,8}}", re.IGNORECASE)
_MARKED = re.compile(
    rf"(?:{_LABEL}|\[\[|\\boxed\{{|\b(?:give|rate) (?:it|this)(?: \w{{1,16}})?? (?:an? )?){_VERDICT}", re.IGNORECASE
)
_OPENING_WORD = re.compile(rf"\W{{0,4}}{_WORD}\**[.,:!]", re.IGNORECASE)
_AFFIRMATIVE = ("yes", "true", "correct", "pass")


def contained(completion: str, template: str) -> str:
    """The completion, unable to end the judge's turn or the place that the template gives it.

    The first character of each control token, and of each of the template's own tags and delimiters, becomes an
    HTML character reference. Anything else stays as it is.
    """
    marks = [*_CONTROL, *(rf"<\s*/?\s*{re.escape(name)}\b" for name in _TAG.findall(template))]
    marks += map(re.escape, _FENCE.findall(template))
    for after in template.split("{completion}")[1:]:
        closing = after.lstrip().partition("\n")[0].partition("{")[0].strip()
        if closing.startswith('"'):
            marks.append('"')
        elif len(closing) >= 3:
            marks.append(re.escape(closing))
    start_of_a_mark = f"(?={'|'.join(marks)})."
    return re.sub(start_of_a_mark, lambda found: f"&#{ord(found[0])};", completion, flags=re.IGNORECASE)


def read_verdict(reply: str, max_score: float, *, is_cut: bool = False) -> float | None:
    """From 0 to 1, or None if the reply does not say one score on that scale.

    A last line that is only a verdict counts first, then the last that is marked as one, then one that opens the reply.
    Of a reply that was cut short, only one that is all verdict counts.
    """
    text = (after_thinking(reply) or "").strip()
    first_line = text.partition("\n")[0]
    found = _ALONE.fullmatch(text)
    if not found and not is_cut:
        found = _ALONE.fullmatch(text.rpartition("\n")[2])
        found = found or next(reversed(list(_MARKED.finditer(text))), None)
        found = found or _ALONE.fullmatch(first_line) or _OPENING_WORD.match(first_line)
    if not found:
        return None
    if found["word"]:
        return float(found["word"].lower() in _AFFIRMATIVE)
    score = float(found["score"])
    is_on_scale = 0 <= score <= max_score and float(found["scale"] or max_score) == max_score
    return score / max_score if is_on_scale else None
