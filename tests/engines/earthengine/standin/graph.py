"""Evaluate an expression graph. Signatures and defaults come from the algorithms.json that the client ships."""

import json
from functools import cache
from pathlib import Path

import ee

CLIENT_DATA = Path(ee.__file__).parent / "tests"
FUNCTIONS = {}


class ServiceError(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def register_function(*names):
    """Register a function whose parameters follow the service's order. Omitted ones accept only their default."""

    def register_implementation(implementation):
        FUNCTIONS.update(dict.fromkeys(names, implementation))
        return implementation

    return register_implementation


@cache
def load_signatures():
    algorithms = json.loads((CLIENT_DATA / "algorithms.json").read_bytes())["algorithms"]
    return {item["name"].rpartition("/")[2]: item.get("arguments", []) for item in algorithms}


class Graph:
    def __init__(self, expression, assets):
        self.nodes, self.assets = expression["values"], assets
        self._root, self._results, self._free_variables = expression["result"], {}, {}

    def evaluate_root(self):
        return self._evaluate_reference(self._root, {}, {})

    def _evaluate_reference(self, key, scope, local_results):
        results = local_results if self._get_free_variables(key) else self._results
        if key not in results:
            results[key] = self._evaluate_node(self.nodes[key], scope, local_results)
        return results[key]

    def _get_free_variables(self, key):
        if key not in self._free_variables:
            self._free_variables[key] = self._find_free_variables(self.nodes[key])
        return self._free_variables[key]

    def _find_free_variables(self, node):
        ((kind, content),) = node.items()
        if kind == "argumentReference":
            return {content}
        if kind == "valueReference":
            return self._get_free_variables(content)
        if kind == "functionDefinitionValue":
            return self._get_free_variables(content["body"]) - set(content["argumentNames"])
        children = [] if kind == "constantValue" else content.get("values") or content.get("arguments") or []
        return set().union(
            *map(self._find_free_variables, children.values() if isinstance(children, dict) else children)
        )

    def _evaluate_node(self, node, scope, local_results):
        ((kind, content),) = node.items()
        match kind:
            case "constantValue":
                return content
            case "valueReference":
                return self._evaluate_reference(content, scope, local_results)
            case "argumentReference":
                return scope[content]
            case "arrayValue":
                return [self._evaluate_node(item, scope, local_results) for item in content["values"]]
            case "dictionaryValue":
                return {key: self._evaluate_node(item, scope, local_results) for key, item in content["values"].items()}
            case "functionDefinitionValue":
                names = content["argumentNames"]
                return lambda *argument_values: self._evaluate_reference(
                    content["body"], scope | dict(zip(names, argument_values, strict=True)), {}
                )
            case "functionInvocationValue":
                return self._call_function(content.get("functionName"), content["arguments"], scope, local_results)
        raise ServiceError(f"The fake server does not implement the node {kind}.")

    def _call_function(self, name, arguments, scope, local_results):
        if name not in FUNCTIONS:
            raise ServiceError(f"The fake server does not implement the function {name}.")
        if name.endswith((".load", ".loadTable")) and any(map(self._find_free_variables, arguments.values())):
            raise ServiceError(f"{name}: Parameter 'id' must be a constant.")
        implementation, argument_values = (
            FUNCTIONS[name],
            {k: self._evaluate_node(v, scope, local_results) for k, v in arguments.items()},
        )
        takes_assets = implementation.__code__.co_varnames[:1] == ("assets",)
        parameter_count, values = implementation.__code__.co_argcount - takes_assets, []
        for index, parameter in enumerate(load_signatures()[name]):
            value = argument_values.pop(parameter["argumentName"], None)
            if value is None and not parameter.get("optional"):
                raise ServiceError(f"{name}: Parameter '{parameter['argumentName']}' is required.")
            if index < parameter_count:
                values.append(parameter.get("defaultValue") if value is None else value)
            elif value not in (None, parameter.get("defaultValue")):
                raise ServiceError(
                    f"The fake server does not implement the argument {parameter['argumentName']} of {name}."
                )
        if argument_values:
            raise ServiceError(f"{name}: Unrecognized arguments {sorted(argument_values)}.")
        return implementation(self.assets, *values) if takes_assets else implementation(*values)
