"""The CustomResourceDefinition, generated from the models."""

from collections.abc import Sequence
from functools import cache

from rljob_api.base import Json
from rljob_api.job import EDITABLE, GROUP, PLURAL, VERSION, RLJob

_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("Step", "integer", ".status.step"),
    ("Metric", "string", ".spec.stop.metric"),
    ("Value", "number", ".status.validation.value"),
    ("Threshold", "number", ".spec.stop.threshold"),
    ("Reason", "string", '.status.conditions[?(@.type=="Running")].reason'),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def crd() -> Json:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Removing the CRD would delete every RLJob with it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": "RLJob", "plural": PLURAL, "singular": "rljob", "shortNames": ["rlj"]},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [
                        {"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS
                    ],
                    "schema": {"openAPIV3Schema": _without_defaults_in_lists(schema())},
                }
            ],
        },
    }


def schema() -> Json:
    source = RLJob.model_json_schema()
    root = _structural(source, source.pop("$defs"))
    fields = root["properties"]
    fields |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    del fields["status"]["default"]
    root["required"] = ["spec"]
    fields["spec"]["x-kubernetes-validations"] += _frozen(fields["spec"])
    return root


_shared_schema = cache(schema)  # which nothing may change


def field_names(path: Sequence[str | int]) -> list[str]:
    node = _shared_schema()
    for part in path:
        node = node["items"] if isinstance(part, int) else node["properties"][part]
    return list(node.get("properties", ()))


def _structural(node: Json, definitions: Json) -> Json:
    """Pydantic's JSON Schema in the subset that Kubernetes takes: no references, unions or nulls."""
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
        node["maxLength"] = max(map(len, node["enum"]))  # CEL's cost estimate needs a bound
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    extra = node.pop("additionalProperties", False)
    if extra is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif extra:
        node["additionalProperties"] = _structural(extra, definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(field, definitions) for name, field in node["properties"].items()}
        if "default" in node:  # the API server checks a default against the rules before it fills in the fields
            node["default"] = {name: f["default"] for name, f in node["properties"].items() if "default" in f}
    return node


def _without_defaults_in_lists(node: Json, in_list: bool = False) -> Json:
    """kubectl and Argo CD compare a list as a whole, so a default inside one would show as a change for ever."""
    node = dict(node)
    if in_list and (default := node.pop("default", None)):
        node["description"] += f" By default {default}."
    if "items" in node:
        node["items"] = _without_defaults_in_lists(node["items"], in_list=True)
    if "properties" in node:
        node["properties"] = {name: _without_defaults_in_lists(f, in_list) for name, f in node["properties"].items()}
    return node


def _frozen(spec: Json) -> list[Json]:
    return [
        {
            "rule": f"has(self.{name}) == has(oldSelf.{name}) && (!has(self.{name}) || self.{name} == oldSelf.{name})",
            "message": f"{name} cannot be edited: only {', '.join(EDITABLE)} can",
        }
        for name in spec["properties"]
        if name not in EDITABLE
    ]
