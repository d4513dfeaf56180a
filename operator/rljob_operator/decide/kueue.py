"""Gang admission: one Kueue Workload stands for all the pods of an attempt, and none exists before it is admitted."""

from rljob_api import RLJob
from rljob_api.base import Json
from rljob_operator.decide import names
from rljob_operator.decide.children import owned
from rljob_operator.decide.merge import merge
from rljob_operator.decide.observed import Admission, Observed
from rljob_operator.decide.roles import Role, pod_counts

API_VERSION = "kueue.x-k8s.io/v1beta2"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def queue_of(job: RLJob) -> str | None:
    return job.metadata.labels.get(QUEUE_LABEL)


def admission_of(job: RLJob, observed: Observed) -> Admission | None:
    child = observed.child("Workload", names.workload(job))
    return child.admission if child else None


def workload(job: RLJob, templates: dict[Role, Json]) -> Json:
    pod_sets = [
        {"name": role.name, "count": count, "template": templates[role]} for role, count in pod_counts(job).items()
    ]
    return owned(
        job, API_VERSION, "Workload", names.workload(job), spec={"queueName": queue_of(job), "podSets": pod_sets}
    )


def placed(template: Json, role: str, admission: Admission, flavors: dict[str, Json]) -> Json:
    """Sends the pods to the nodes whose quota they were given, as Kueue does for the kinds it knows."""
    of_flavors = [
        flavors[name] | {"nodeSelector": flavors[name].get("nodeLabels")} for name in admission.flavors.get(role, ())
    ]
    for update in (*of_flavors, *admission.updates.get(role, ())):
        for section, keys in (("spec", ("nodeSelector", "tolerations")), ("metadata", ("labels", "annotations"))):
            template = merge(template, {section: {key: update[key] for key in keys if update.get(key)}})
    return template
