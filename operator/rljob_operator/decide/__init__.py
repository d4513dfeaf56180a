"""What a job's status and children should be, as a function of what is observed."""

from rljob_operator.decide.plan import Plan, decide, give_up
from rljob_operator.decide.sweep import decide_sweep

__all__ = ["Plan", "decide", "decide_sweep", "give_up"]
