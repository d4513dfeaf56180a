"""This module generates the CustomResourceDefinitions from the Pydantic models of the API."""

from collections.abc import Sequence
from functools import cache

from rljob_api.base import Json, Model
from rljob_api.job import EDITABLE, GROUP, PLURAL, VERSION, RLJob
from rljob_api.sweep import SWEEP_EDITABLE, SWEEP_PLURAL, RLSweep

Column = tuple[str, str, str]  # A printer column has a title, a type and a JSON path.
_PHASE = ("Phase", "string", ".status.phase")
_REASON = ("Reason", "string", '.status.conditions[?(@.type=="Running")].reason')
_AGE = ("Age", "date", ".metadata.creationTimestamp")
_COSTS = (
    ("GPU-Seconds", "integer", ".status.gpuSeconds"),
    ("GPU-Hours", "number", ".status.gpuHours"),
    ("Budget", "number", ".spec.budget.gpuHours"),
    ("Idle", "number", ".status.idleShare"),
)
_FORECAST = (
    ("Min-Steps-Left", "integer", ".status.forecast.stepsLow"),
    ("Max-Steps-Left", "integer", ".status.forecast.stepsHigh"),
    ("Min-GPU-Hours-Left", "number", ".status.forecast.gpuHoursLow"),
    ("Max-GPU-Hours-Left", "number", ".status.forecast.gpuHoursHigh"),
)
_JOB_COLUMNS = (
    _PHASE,
    ("Step", "integer", ".status.step"),
    ("Metric", "string", ".spec.stop.metric"),
    ("Value", "number", ".status.validation.value"),
    ("Threshold", "number", ".spec.stop.threshold"),
    _REASON,
    _AGE,
)
_SWEEP_COLUMNS = (
    _PHASE,
    ("Best", "string", ".status.best.trial"),
    ("Value", "number", ".status.best.value"),
    ("Threshold", "number", ".spec.template.stop.threshold"),
    _REASON,
    _AGE,
)


def crd() -> Json:
    scale = {"specReplicasPath": ".spec.generation.replicas", "statusReplicasPath": ".status.generationReplicas"}
    return _definition(RLJob, PLURAL, "rlj", _JOB_COLUMNS, (*_COSTS, *_FORECAST), {"scale": scale})


def sweep_crd() -> Json:
    return _definition(RLSweep, SWEEP_PLURAL, "rlsw", _SWEEP_COLUMNS, _COSTS, {})


def _definition(
    kind: type[Model], plural: str, short: str, columns: Sequence[Column], wide: Sequence[Column], subresources: Json
) -> Json:
    printed: list[Json] = [{"name": name, "type": of, "jsonPath": path} for name, of, path in columns]
    printed += [{"name": name, "type": of, "jsonPath": path, "priority": 1} for name, of, path in wide]
    names = {"kind": kind.__name__, "plural": plural, "singular": kind.__name__.lower(), "shortNames": [short]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # The annotation makes Helm keep the CRD, because removing a CRD deletes every object of its kind.
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": names,
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}} | subresources,
                    "additionalPrinterColumns": printed,
                    "schema": {"openAPIV3Schema": _without_defaults_in_lists(schema(kind))},
                }
            ],
        },
    }


def schema(kind: type[Model] = RLJob) -> Json:
    root = _plain_schema(kind)
    fields = root["properties"]
    fields |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    # Helm and Flux would take an object without a status as healthy, before the operator has seen it.
    fields["status"]["default"] = {"observedGeneration": -1}
    root["required"] = ["spec"]
    spec = fields["spec"]
    spec["x-kubernetes-validations"] += _frozen(spec, EDITABLE if kind is RLJob else SWEEP_EDITABLE)
    if kind is RLJob:
        validation = spec["properties"]["validation"]
        validation["x-kubernetes-validations"] += _frozen(validation, ["everySteps"])
    return root


def _plain_schema(model: type[Model]) -> Json:
    source = model.model_json_schema()
    return _structural(source, source.pop("$defs"))


_shared_schema = cache(_plain_schema)  # Callers must not change the cached schema.


def field_names(model: type[Model], path: Sequence[str | int]) -> list[str]:
    node = _shared_schema(model)
    for part in path:
        node = node["items"] if isinstance(part, int) else node["properties"][part]
    return list(node.get("properties", ()))


def _structural(node: Json, definitions: Json) -> Json:
    """Converts Pydantic's JSON Schema to the subset that Kubernetes accepts, without references, unions or nulls."""
    if not node:  # An empty schema allows any value.
        return {"x-kubernetes-preserve-unknown-fields": True, "nullable": True}
    node = dict(node)
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
        node = only | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if node.get("default", ...) is None:
        del node["default"]
    for bound, key in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if key in node:
            node[bound] = node[key]
            node[key] = True
    if "enum" in node:
        node["maxLength"] = max(map(len, node["enum"]))  # CEL's cost estimate needs a bound on the length.
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    extra = node.pop("additionalProperties", False)
    if extra is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif extra:
        node["additionalProperties"] = _structural(extra, definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(field, definitions) for name, field in node["properties"].items()}
        # The API server checks a default against the rules before it fills in the default's own fields.
        if "default" in node:
            node["default"] = {name: f["default"] for name, f in node["properties"].items() if "default" in f}
    return node


def _without_defaults_in_lists(node: Json, in_list: bool = False) -> Json:
    """Returns the schema with the defaults inside lists moved into the descriptions.

    kubectl and Argo CD compare a list as a whole, so a default inside a list would show as a change for ever.
    """
    node = dict(node)
    if in_list and (default := node.pop("default", None)):
        node["description"] += f" The default is {default}."
    if "items" in node:
        node["items"] = _without_defaults_in_lists(node["items"], in_list=True)
    if "properties" in node:
        node["properties"] = {name: _without_defaults_in_lists(f, in_list) for name, f in node["properties"].items()}
    return node


def _frozen(spec: Json, editable: Sequence[str]) -> list[Json]:
    """Returns the CEL rules that forbid edits of every field of `spec` that is not in `editable`.

    A sweep's parameters get no rule, because their values have no type and CEL cannot see them.
    """
    return [
        {
            "rule": f"has(self.{name}) == has(oldSelf.{name}) && (!has(self.{name}) || self.{name} == oldSelf.{name})",
            "message": f"{name} cannot be edited: only {', '.join(editable)} can",
        }
        for name in spec["properties"]
        if name not in (*(field.partition(".")[0] for field in editable), "parameters")
    ]
