import json
import time

from tools.cluster.cluster import SYSTEM

# The panels that a plain GRPO job leaves empty, and the kind of job that fills each.
OF_OTHER_KINDS = {"Token accuracy (SFT)": "tiny-sft", "Preferences (DPO)": "tiny-dpo", "KL to the teacher": "tiny"}


def check_dashboards(cluster, space, start, job_for, board="RLJob"):
    """Every query of a panel has data for the job that `job_for` gives its title, if any. It returns the window."""
    window = {"start": start, "end": time.time(), "step": 2}
    boards = [
        json.loads(text)
        for each in cluster.get(SYSTEM, "cm", "-lgrafana_dashboard=1")["items"]
        for text in each["data"].values()
    ]
    panels = [panel for each in boards if each["title"].startswith(board) for panel in each["panels"]]
    queries = [(panel, target["expr"]) for panel in panels for target in panel.get("targets", [])]
    assert (len(boards), len(queries) > 9) == (3, True)
    assert board != "RLJob" or OF_OTHER_KINDS.keys() < {panel["title"] for panel, _ in queries}
    for panel, query in queries:
        if job := job_for(panel["title"]):
            variables = {"$namespace": space.name, "$rljob": job, "$rlsweep": job, "$window": "2m", "$__range": "1h"}
            for name, value in variables.items():
                query = query.replace(name, value)
            points = [value for series in cluster.query(query, **window) for _, value in series["values"]]
            assert set(points) - {"NaN"}, f"{panel['title']} has no data: {query}"
            assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
    return window
