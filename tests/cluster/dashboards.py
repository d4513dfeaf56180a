import json
import time

from tools.cluster.cluster import SYSTEM

# A plain GRPO job leaves these panels empty. Each maps to the name of a job that fills it.
OF_OTHER_KINDS = {"Token accuracy (SFT)": "tiny-sft", "Preferences (DPO)": "tiny-dpo", "KL to the teacher": "tiny"}
OF_OTHER_KINDS |= {"Expert imbalance": "tiny", "Router agreement": "tiny"}
OF_SANDBOXES = ("Sandboxes", "Waits for a sandbox", "Sandbox failures")
OF_OTHER_KINDS |= dict.fromkeys(OF_SANDBOXES)  # test_sandboxes.py fills these.
OF_FORECAST = ("Forecast: steps left", "Forecast: GPU-hours left")
OF_OTHER_KINDS |= dict.fromkeys(OF_FORECAST)  # test_forecast.py fills these.


def check_dashboards(cluster, space, start, job_for, board="RLJob"):
    """Checks that every query of a panel has data, and returns the time window that was queried.

    `job_for` maps a panel's title to the job to check, or to None to skip the panel.
    """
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
