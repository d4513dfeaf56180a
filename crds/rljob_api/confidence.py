"""The names under which a validation's metrics say how certain they are. The trainer computes them."""

STDERR = "_stderr"  # ends the name of a metric's standard error
ROWS = "rows"  # the metric that says how many distinct rows were measured
OWN_ROWS = "_rows"  # ends the name of a metric's own count, where it has values for fewer rows
SKEW = "_skew"  # ends the name of the skewness of a metric's rows. Only the stop metric keeps it, for its bound
BOUND = "_bound"  # ends the name of the stop metric's one-sided bound, under stop.confidence
