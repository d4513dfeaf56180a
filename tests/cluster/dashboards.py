import json
import time

from tools.cluster.cluster import SYSTEM

# The panels that a plain GRPO job leaves empty, and the kind of job that fills each.
OF_OTHER_KINDS = {"Token accuracy (SFT)": "tiny-sft", "Preferences (DPO)": "tiny-dpo", "KL to the teacher": "tiny"}


def check_dashboards(cluster, space, start, job_for):
    """Every query of a panel has data for the job that `job_for` gives its title, if any. It returns the window."""
    window = {"start": start, "end": time.time(), "step": 2}
    boards = [
        json.loads(text)
        for each in cluster.get(SYSTEM, "cm", "-lgrafana_dashboard=1")["items"]
        for text in each["data"].values()
    ]
    queries = [
        (panel, target["expr"]) for board in boards for panel in board["panels"] for target in panel.get("targets", [])
    ]
    assert (len(boards), len(queries) > 40) == (2, True)
    assert OF_OTHER_KINDS.keys() < {panel["title"] for panel, _ in queries}
    for panel, query in queries:
        if job := job_for(panel["title"]):
            for name, value in {"$namespace": space.name, "$rljob": job, "$window": "2m", "$__range": "1h"}.items():
                query = query.replace(name, value)
            points = [value for series in cluster.query(query, **window) for _, value in series["values"]]
            assert set(points) - {"NaN"}, f"{panel['title']} has no data: {query}"
            assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
    return window
