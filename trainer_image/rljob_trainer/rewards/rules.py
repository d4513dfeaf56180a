"""The verifiable rewards."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

_NUMBER_START = re.compile(r"(-[$€£]?\.?|(?<!\.)\.)\d")
_PREFIX = re.compile(r"(?<![#@.-])[#@.-]$")  # one mark that touches the text, as in .NET or -x
_SUFFIX = re.compile(r" ?[%‰]|#+|-+|\*+|'+")
_INTERVAL = re.compile(r"(?=.*[\d∞])[^,]+(,[^,]+)+")  # or a point or a set: its brackets are part of it
_GSM8K_MARK = re.compile(r"####[ \t]*(\S[^\n]*)")
_PLAIN_NUMBER = re.compile(r"-?\$?\d[\d,]*(\.\d+)?")


def exact_match(completion: str, answer: str) -> bool:
    return _bare(completion) == _bare(answer)


def _bare(text: str) -> str:
    """Without the punctuation around it, except what tells one label from another: C#, A-, 5%, -5 or [0, 1)."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().replace("\u2212", "-").split())
    start = 0
    end = len(text)
    while start < end and _is_punctuation(text[start]) and not _NUMBER_START.match(text, start):
        start += 1
    while end > start and _is_punctuation(text[end - 1]):
        end -= 1
    before, core, after = text[:start], text[start:end], text[end:]
    if not core:  # an answer may be all punctuation
        return text
    prefix = _PREFIX.search(before[-2:])
    suffix = _SUFFIX.match(after)
    is_closing = suffix and suffix[0][0] in before  # as in *bold*, 'quoted' or -dashed-
    if prefix and not (is_closing and after.startswith(prefix[0])):
        core = prefix[0] + core
    if suffix and not is_closing:
        core += suffix[0].strip()
    if _INTERVAL.fullmatch(core):
        return _brackets(before)[-1:] + core + _brackets(after)[:1]
    return core


def _is_punctuation(character: str) -> bool:
    return character in " `" or unicodedata.category(character).startswith("P")


def _brackets(text: str) -> str:
    return "".join(character for character in text if character in "()[]{}")


def regex_match(completion: str, pattern: str) -> bool:
    return re.search(pattern, completion, re.DOTALL) is not None


def math_match(completion: str, answer: str) -> bool:
    """Has no time limit of its own: it runs in a worker that is killed when it takes too long."""
    from math_verify import verify

    return bool(verify(_gold(answer), _last_answer(completion), timeout_seconds=None))


@lru_cache(maxsize=256)
def _gold(answer: str) -> Any:
    if "####" in answer or "\\boxed" in answer:
        return _last_answer(answer)
    # A bare 2\sqrt{2} is one expression, from which a search for numbers would take the 2.
    bare = not re.search(r"\$|\\[(\[]|(?<![\\A-Za-z])[A-Za-z]{3,} ", answer) and not _PLAIN_NUMBER.fullmatch(answer)
    return (bare and _parse(f"\\boxed{{{answer}}}")) or _parse(answer)


def _last_answer(text: str) -> Any:
    """One answer, the last that is marked as one, so that listing candidates earns nothing."""
    marks = [mark for mark in _GSM8K_MARK.finditer(text) if not re.match(r"[A-Za-z]{3}|\d+\.\s+[A-Za-z]", mark[1])]
    boxed = text.rfind("\\boxed")
    if marks and marks[-1].start() > boxed:
        return _gold(marks[-1][1].strip().rstrip(".").replace("####", ""))
    if boxed >= 0:
        depth = 0
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, boxed):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return _parse(text[boxed : brace.end()])
    return _parse(text)


def _parse(text: str) -> Any:
    from math_verify import parse

    return parse(text, parsing_timeout=None)
