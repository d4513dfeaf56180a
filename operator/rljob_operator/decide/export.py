"""After training: one small pod delivers the model, and only then is the job Complete. Kubernetes retries it."""

from rljob_api import RLJob, Status
from rljob_api.base import Json
from rljob_api.redact import redact
from rljob_api.status import Ending
from rljob_operator.decide import children
from rljob_operator.decide.conditions import MAX_MESSAGE, in_phase
from rljob_operator.decide.observed import EXPORT, Child, Observed, Reason, Settings
from rljob_operator.decide.roles import EXPORTER
from rljob_operator.decide.templates import pod_template

EXPORT_FAILED = "ExportFailed"


def is_under_way(job: RLJob) -> bool:
    return bool(job.status.ending and job.spec.export) and job.status.phase == "Running"


def reopened(job: RLJob, observed: Observed, settings: Settings) -> Status | None:
    """For a Complete job that has been given an export since."""
    status = job.status
    complete = status.condition("Complete")
    if status.phase != "Complete" or not complete or not job.spec.export or status.exported_to:
        return None
    others = [condition for condition in status.conditions or [] if condition is not complete]
    job = job.replace(status=status.replace(conditions=others, completion_time=None, start_time=None))
    return begun(job, Reason(complete.reason, complete.message), observed, settings)


def begun(job: RLJob, why: Reason, observed: Observed, settings: Settings) -> Status:
    """`why` is how training ended. That ends the attempt, and so frees its pods."""
    ending = Ending(reason=why.reason, message=why.message)
    status = job.status.replace(ending=ending, image=settings.image, started_with=None)
    return next_status(job.replace(status=status), observed)


def next_status(job: RLJob, observed: Observed) -> Status:
    """Of a job whose training has ended. Removing spec.export completes it."""
    status = job.status.replace(retry_time=None)
    ending = status.ending
    assert ending
    now = observed.now
    if not job.spec.export:
        return in_phase(status, "Complete", Reason(ending.reason, ending.message), now)
    uri = redact(job.spec.export.uri)
    child = _child(job, observed)
    if child and child.outcome == "Succeeded":
        status = status.replace(exported_to=uri)
        return in_phase(status, "Complete", Reason(ending.reason, f"{ending.message} The model is in {uri}."), now)

    pods = sorted((pod for pod in observed.pods if pod.role == EXPORT), key=lambda pod: pod.scheduled_at or now)
    for pod in (pod for pod in pods if pod.exit and pod.exit.code):
        said = pod.exit and pod.exit.report and pod.exit.report.message
        status = status.replace(last_failure=f"The export failed: {said or 'its pod was ended.'}"[:MAX_MESSAGE])
    if child and child.outcome:
        why = f"The model is on the volume, where `rljob fetch` reads it. {status.last_failure or ''}"
        return in_phase(status, "Failed", Reason(EXPORT_FAILED, why.strip()), now)
    problems = (pod.problem for pod in pods if pod.problem and not pod.ended and now >= pod.patient_until)
    exporting = Reason("Exporting", f"{ending.message} The model is on its way to {uri}.")
    return in_phase(status, "Running", exporting, now, observed.refusal or next(problems, None))


def wanted(job: RLJob, observed: Observed, settings: Settings) -> list[Json]:
    """Its pod waits for the attempt's to go, since the volume may serve only one node."""
    config = children.config(job)
    if observed.live_pods and not _child(job, observed):
        return [config]
    spec = {
        "parallelism": 1,
        "suspend": False,
        "backoffLimit": job.spec.backoff_limit,
        "podFailurePolicy": {
            "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
        },
        "template": pod_template(job, EXPORTER, settings, one_node=False),
    }
    return [config, children.owned(job, "batch/v1", "Job", EXPORTER.keeper_name(job), spec=spec)]


def _child(job: RLJob, observed: Observed) -> Child | None:
    return observed.child("Job", EXPORTER.keeper_name(job))
