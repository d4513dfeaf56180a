"""What a job's status and children should be, as a function of what is observed."""

from rljob_operator.decide.plan import Plan, decide, give_up

__all__ = ["Plan", "decide", "give_up"]
