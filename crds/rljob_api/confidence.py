"""This module names the metrics that say how certain a validation's scores are. The trainer computes them."""

STDERR = "_stderr"  # This suffix names a metric's standard error.
ROWS = "rows"  # This metric counts the distinct data rows that a validation measured.
# This metric counts the distinct rows that a validation left out, and is reported only if the validation ended early.
UNMEASURED = "rows_unmeasured"
# This suffix names a metric's own row count, which is reported if only some rows have a value for the metric.
OWN_ROWS = "_rows"
# This suffix names the skewness of a metric over the rows. Only the stop metric keeps its skewness, which its
# confidence bound needs.
SKEW = "_skew"
# This suffix names the stop metric's one-sided confidence bound, which is reported if stop.confidence is set.
BOUND = "_bound"
