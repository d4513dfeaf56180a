"""Holds the built-in code that runs in a reward's worker process: checks that might hang, and reward models."""

import logging
import re
from collections.abc import Sequence

from rljob_api.base import Json
from rljob_api.inputs import Pretrained
from rljob_trainer.base.images import Image
from rljob_trainer.workers.rewards.extraction import last_match
from rljob_trainer.workers.rewards.math_match import math_match


class MathCheck:
    """Checks answers with math-verify, whose parser is loaded in advance."""

    def __init__(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # math-verify warns that its own time limit is off.
        math_match("\\boxed{\\frac{1}{2}}", "0.5")  # The first call is slow, because it loads the parser.

    def passes(self, completion: str, answers: list[str]) -> bool:
        return any(math_match(completion, answer) for answer in answers)


class Search:
    """Searches text with a user's regular expression, in which a dot also matches a line break."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    def is_in_any(self, texts: set[str]) -> bool:
        return any(re.search(self._pattern, text, re.DOTALL) for text in texts)

    def last_match(self, text: str) -> str | None:
        return last_match(self._pattern, text)


class LearnedReward:
    """Runs a reward model, on the first GPU or on the CPU."""

    def __init__(self, model: Pretrained, on_gpu: bool, micro_batch_tokens: int | None) -> None:
        from rljob_trainer.learner.scoring import ConversationScorer

        self._scorer = ConversationScorer(model, on_gpu, micro_batch_tokens)

    def score(self, conversations: list[list[Json]], where: str, images: Sequence[Image]) -> list[float]:
        return self._scorer.score(conversations, where, images)
