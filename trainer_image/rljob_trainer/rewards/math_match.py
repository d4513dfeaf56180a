"""Comparing a completion with an answer as mathematics.

math-verify does the algebra. This file finds the one answer that a text gives, and handles what math-verify misreads:
units, lists, exponents, mixed numbers, times of day, letters of choices, words and very small numbers.
"""

import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rljob_trainer.rewards.text_match import exact_match

DECIMALS = 6  # to which numbers must agree
SIGNIFICANT_DIGITS = 4  # likewise, for numbers so small that this asks more

_HASHES = re.compile(r"####+[ \t]*([^\s#][^\n]*)")  # GSM8K's mark, or a heading of Markdown
_HEADING = re.compile(r"[^\w\\]*(?:[A-Za-z]{3}|(?:\d+[.):]|\d+(?:st|nd|rd|th)|[A-Za-z]{1,2}[.):$]?)[\s*]+[A-Za-z]{3})")
_SAYS_ANSWER = re.compile(r"\b(?:answer|option|choice)(?: is\b|[*]*:)[\s*:]*", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_LATEX_SPACE = re.compile(r"\\[ ,;]|~")

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_PLAIN_NUMBER = re.compile(rf"-?\$?{_NUMBER}")
_LIST = re.compile(rf"(?<![\d.])-?{_NUMBER}(?:(?:, ?and |, ?|; ?| and )-?{_NUMBER})+")
_EXPONENT = re.compile(r"(?<![\w.])(\d{1,30}(?:\.\d{1,30})?)[eE]([-+]?\d{1,3})(?!\w|\.\d)")
_MIXED = re.compile(r"(?<![\w./^])(\d{1,9}) (\d{1,9})/(\d{1,9})(?![\w/^]|\.\d)")
_VULGAR = re.compile(r" ?([¼-¾⅐-⅞])")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NO_UNIT = r"(?:and|to|sqrt|sin|cos|tan|log|exp|mod|percent|times|plus|minus|over|squared|cubed|abc|xyz)\b"
_QUANTITY = re.compile(
    rf"(?P<sign>-?)(?:\\?\$|[€£¥₹]|USD|EUR|GBP)? ?(?P<number>-?{_NUMBER}(?:/\d+)?)(?: (?P<scale>{'|'.join(_SCALES)}))?"
    rf"(?: ?[€£°][CF]?| (?!{_NO_UNIT})(?:[^\W\d_]{{3}}|[kcm][mglL]\b|m/s|ft\b)(?:[^\W\d_]|[ ./-]|\^[23])*)?"
)
_TIME = re.compile(r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?![\d:])(?: *([ap])\.?m\b\.?)?", re.IGNORECASE)
_CHOICE = re.compile(r"\(?([A-J])\)?\.?")
_LEADING_CHOICE = re.compile(r"[\s*$]*\(?([A-J])(?:[).:]|[\s*$]*$)")
_ANY_CHOICE = re.compile(r"(?<![\w'\\])(?![AI] (?!is\b|or\b)[a-z])([A-J])(?![\w'])")  # but not the words A and I
_WORDS = re.compile(r"(?i)yes|no|(?=.*[^\W\d_]{4})(?:[^\W\d_]|[ '.-])+")


def math_match(completion: str, answer: str) -> bool:
    """Has no time limit of its own: it runs in a worker that is killed when it takes too long."""
    marked = _marked(completion)
    gold = _plain(_marked(answer) or answer)
    if time := _TIME.fullmatch(gold):
        return _same_time(time, _plain(marked or completion))
    if (choice := _CHOICE.fullmatch(gold)) and (chosen := _chosen(completion, marked)):
        return chosen == choice[1]
    is_verbatim = exact_match(_plain(marked or _said(completion)).replace("$", ""), gold)
    if _WORDS.fullmatch(gold) or (is_verbatim and gold.isalpha()):  # as a product of letters, any anagram would do
        return is_verbatim
    if marked is None and _is_list(gold) and (lists := _LIST.findall(_plain(completion))):
        marked = lists[-1]
    given = _parse(_spelled_out(completion)) if marked is None else _readings(marked)
    return any(_equal(right, candidate) for right in _gold(answer) for candidate in given)


def _marked(text: str) -> str | None:
    """One answer, the last that is marked as one, so that listing candidates earns nothing."""
    marks = [mark for mark in _HASHES.finditer(text) if not _HEADING.match(mark[1])]
    boxed = text.rfind("\\boxed")
    if marks and marks[-1].start() > boxed:
        return marks[-1][1].replace("####", "").strip().rstrip(".").strip("*")
    if boxed >= 0:
        depth = 0
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, boxed):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[text.index("{", boxed) + 1 : brace.start()]
    return None


def _said(text: str) -> str:
    """What follows the last "the answer is", or else all."""
    return _SAYS_ANSWER.split(text)[-1]


def _plain(latex: str) -> str:
    return " ".join(_LATEX_SPACE.sub(" ", _TEXT_COMMAND.sub(r" \1", latex)).replace("\\!", "").split())


def _same_time(gold: re.Match[str], text: str) -> bool:
    """The last time in the text. Morning and afternoon count only where both sides say which."""

    def seconds(time: re.Match[str]) -> int:
        hour = int(time[1]) % 12 + 12 * (time[4].lower() == "p") if time[4] else int(time[1])
        return (hour * 60 + int(time[2])) * 60 + int(time[3] or 0)

    times = list(_TIME.finditer(text))
    if not times:
        return False
    period = 12 if bool(gold[4]) != bool(times[-1][4]) else 24
    return (seconds(gold) - seconds(times[-1])) % (period * 3600) == 0


def _chosen(completion: str, marked: str | None) -> str | None:
    if leading := _LEADING_CHOICE.match(_plain(_said(completion) if marked is None else marked)):
        return leading[1]
    if marked is not None:
        return None
    said = _said(completion)
    letters: list[str] = _ANY_CHOICE.findall(said) or [""]
    return letters[-1 if said == completion or " or " in said[:8] else 0] or None


def _is_list(text: str) -> bool:
    return bool(_LIST.fullmatch(text)) and not _PLAIN_NUMBER.fullmatch(text)


def _spelled_out(text: str) -> str:
    """3e-05 as 0.00003, and 3 1/2 or 3½ as 7/2."""
    text = _VULGAR.sub(lambda found: " " + unicodedata.normalize("NFKC", found[1]).replace("\u2044", "/"), text)
    text = _MIXED.sub(lambda found: f"{int(found[1]) * int(found[3]) + int(found[2])}/{found[3]}", text)
    return _EXPONENT.sub(lambda found: f"{Decimal(found[0]):f}", text)


@lru_cache(maxsize=256)
def _gold(answer: str) -> list[Any]:
    marked = _marked(answer)
    if marked is not None:
        return _readings(marked)
    is_sentence = re.search(r"(?<![\\A-Za-z])[A-Za-z]{3,} |####", _TEXT_COMMAND.sub("", answer))
    is_expression = not is_sentence or _is_list(answer) or _QUANTITY.fullmatch(_plain(_spelled_out(answer)))
    return _readings(answer) if is_expression else _parse(_spelled_out(answer))


def _readings(expression: str) -> list[Any]:
    """Of a text that is one answer. Most have one reading, but 2,5 may be a list, and the e of 2e-1 Euler's."""
    spelled = _spelled_out(expression)
    plain = _plain(spelled)
    if _is_list(plain):
        numbers = (number.replace(",", "") for number in re.findall(rf"-?{_NUMBER}", plain))
        texts = [", ".join(numbers), *([plain.replace(",", ".")] if re.fullmatch(r"-?\d+,\d+", plain) else [])]
    elif quantity := _QUANTITY.fullmatch(plain):
        number = quantity["sign"] + quantity["number"].replace(",", "")
        texts = [number, *([rf"{number} \cdot 10^{{{_SCALES[quantity['scale']]}}}"] if quantity["scale"] else [])]
    elif re.search(r"(?<!\\)(?:\$|\\[(\[])", spelled):  # it has delimiters of its own
        return _parse(spelled)
    else:
        texts = [spelled]
    if re.fullmatch(r"-?\d+e[-+][1-9]", expression):
        texts.append(expression)
    # In a box, since a search for numbers would take the 2 from 2\sqrt{2}.
    return [parsed for text in texts for parsed in _parse(f"\\boxed{{{text}}}")] or _parse(spelled)


def _equal(gold: Any, given: Any) -> bool:
    from math_verify import verify

    sizes = [size for value in (gold, given) for size in _decimal_sizes(value) if size]
    decimals = max([DECIMALS, *(SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(size)) for size in sizes)])
    if not verify(gold, given, float_rounding=decimals, timeout_seconds=None):
        return False
    with suppress(TypeError, ValueError, OverflowError):  # one of them is no real number
        values = [float(value.doit()) for value in (gold, given) if not isinstance(value, str)]
        if len(values) == 2 and min(map(abs, values)) < 10**-DECIMALS:  # math-verify takes such differences for 0
            return math.isclose(*values, rel_tol=10 ** (1 - SIGNIFICANT_DIGITS))
    return True


def _decimal_sizes(value: Any) -> list[float]:
    from sympy import Float

    return [] if isinstance(value, str) else [min(abs(float(number)), 1) for number in value.atoms(Float)]


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return list(parse(text, parsing_timeout=None))
