"""A process that runs checks which might hang, and users' reward functions. One JSON line in, one out."""

import asyncio
import importlib
import inspect
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rljob_trainer.rewards.rules import math_match, regex_match
from rljob_trainer.runtime.processes import die_with_parent


def _prepare(kind: str, target: str = "", folder: str = "") -> Callable[[Any], Any]:
    if kind == "math":
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off
        math_match("\\boxed{\\frac{1}{2}}", "0.5")  # loads the parser, which is slow once
        return lambda request: math_match(*request)
    if kind == "regex":
        return lambda completion: regex_match(completion, target)
    if folder:
        sys.path.insert(0, folder)
    module, name = re.split(r"[.:](?=\w+$)", target)
    function = getattr(importlib.import_module(module), name)
    parameters = inspect.signature(function).parameters
    loop = asyncio.new_event_loop()
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def call(keywords: dict[str, Any]) -> Any:
        keywords["trainer_state"] = SimpleNamespace(**keywords["trainer_state"])
        keywords |= {"log_extra": lambda *_: None, "log_metric": lambda *_: None}
        result = function(**{key: value for key, value in keywords.items() if takes_all or key in parameters})
        if inspect.isawaitable(result):
            result = loop.run_until_complete(result)
        return [None if value is None else float(value) for value in result]

    return call


def main() -> None:
    die_with_parent()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a print in a reward function goes to the log
    handle = None
    for line in sys.stdin:
        try:
            if handle is None:
                handle = _prepare(*json.loads(line))
                reply = {"value": None}
            else:
                reply = {"value": handle(json.loads(line))}
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            inside = frame.filename == __file__ or frame.filename.startswith("<")
            place = "" if inside else f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
            reply = {"error": f"{type(error).__name__}: {error}{place}"}  # type: ignore[dict-item]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
