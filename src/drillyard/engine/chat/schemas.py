"""A tool's JSON schema, taken apart into what a call can spell: lists of arguments, each with a schema of its own."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator
from referencing import Registry

from drillyard.engine.chat.syntax import OTHERS

Schema = Mapping[str, Any]

# One way to satisfy a schema: parts that must all hold, none with a `$ref`, `anyOf` or the like at its top.
Branch = Sequence[Schema]

_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "dependentRequired")
# References can loop, and alternatives multiply.
_MOST_STEPS = 2000
_ROOT = "#/$defs/parameters"


@dataclass(frozen=True, kw_only=True)
class Argument:
    """`schema` holds all that it refers to."""

    name: str
    schema: Schema
    required: bool


@dataclass(frozen=True, kw_only=True)
class Form:
    """One list of arguments that a tool takes. `others` is the schema of arguments by any other name, if it has any."""

    arguments: Sequence[Argument] = ()
    others: Schema | None = None


def forms(parameters: Schema) -> list[Form]:
    """Most tools have one. An `anyOf` or `oneOf` over the arguments gives several."""
    return [form for branch in branches(parameters) if (form := _form(branch, parameters))]


def signature(parameters: Schema) -> dict[str, Schema]:
    """Each argument's schema, in whichever of the tool's forms it appears."""
    options: dict[str, list[Schema]] = {}
    for form in forms(parameters):
        for argument in form.arguments:
            options.setdefault(argument.name, []).append(argument.schema)
        if form.others is not None:
            options.setdefault(OTHERS, []).append(form.others)
    named: dict[str, Any] = {
        "$defs": next((s["$defs"] for schemas in options.values() for s in schemas if "$defs" in s), {})
    }
    return {name: {"anyOf": schemas} | named for name, schemas in options.items()}


def branches(schema: Schema) -> Iterator[Branch]:
    """The alternatives of a schema whose references point into itself."""
    stack: list[tuple[list[Any], list[Schema]]] = [([schema], [])]
    for _ in range(_MOST_STEPS):
        if not stack:
            return
        pending, parts = stack.pop()
        if not pending:
            yield parts
        elif (first := pending[0]) is not False:
            first = first if isinstance(first, Mapping) else {}
            if keyword := next((key for key in _COMBINING if key in first), None):
                rest = {key: value for key, value in first.items() if key != keyword}
                options = _options(keyword, first[keyword], schema)
                stack += [([rest, *option, *pending[1:]], parts) for option in reversed(options)]
            else:
                stack.append((pending[1:], [*parts, first]))


def types_in(branch: Branch) -> set[str]:
    """The JSON types that all parts allow. Empty if none names a type."""
    named = [{kind} if isinstance(kind, str) else set(kind) for part in branch if (kind := part.get("type"))]
    named = [kinds | {"integer"} if "number" in kinds else kinds for kinds in named]
    return set.intersection(*named) if named else set()


def values_in(branch: Branch) -> list[Any] | None:
    """Those of its `const` or `enum`, if it has one."""
    listed = ([part["const"]] if "const" in part else part.get("enum") for part in branch)
    return next((list(values) for values in listed if values is not None), None)


def types_of(schema: Schema) -> set[str]:
    """The JSON types that any branch names. Listing a text names `string`."""
    options = list(branches(schema))
    texts = {"string" for branch in options for value in values_in(branch) or () if isinstance(value, str)}
    return texts.union(*map(types_in, options))


def checker(schema: Schema) -> Callable[[Any], bool]:
    """Tells whether a value fits. None fits a schema that is broken. A reference to a URL is never fetched."""
    validator = Draft202012Validator(schema, registry=Registry())

    def fits(value: Any) -> bool:
        try:
            return validator.is_valid(value)
        except Exception:  # jsonschema does not check a schema before use, so a broken one raises anything.
            return False

    return fits


def _options(keyword: str, value: Any, root: Schema) -> list[list[Any]]:
    """What a combining keyword stands for: alternatives, each a list of schemas that must all hold."""
    if keyword == "$ref":
        return [[_target(str(value), root)]]
    if keyword == "dependentRequired":
        return [[{"anyOf": [_without([name]), {"required": needed}]} for name, needed in value.items()]]
    if keyword == "allOf":
        return [list(value)]
    options = [option if isinstance(option, Mapping) else {"allOf": [option]} for option in value]
    if keyword == "anyOf":
        return [[option] for option in options]
    # Exactly one must hold, so each goes without what only the others require.
    needed = [name for option in options for name in _required(option)]
    own = ({*_required(option), *option.get("properties", ())} for option in options)
    return [[o, _without([n for n in needed if n not in names])] for o, names in zip(options, own, strict=True)]


def _without(names: Sequence[str]) -> Schema:
    return {"properties": dict.fromkeys(names, False)}


def _required(schema: Schema) -> list[str]:
    """Some authors write `required: true` on a property, which names no argument."""
    return names if isinstance(names := schema.get("required"), list) else []


def _target(reference: str, root: Schema) -> Any:
    """What a JSON pointer such as `#/$defs/Item` points to, or None."""
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        children = {str(place): item for place, item in enumerate(found)} if isinstance(found, list) else found
        found = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
    return found if reference == "#" or reference.startswith("#/") else None


def _form(branch: Branch, root: Schema) -> Form | None:
    """None if the branch requires an argument that it forbids."""

    def schema_of(name: str | None) -> Schema | None:
        rules = [(part.get("properties") or {}).get(name, part.get("additionalProperties")) for part in branch]
        if any(rule is False for rule in rules):
            return None
        held = [rule for rule in rules if isinstance(rule, Mapping)] or [{}]
        return _standalone({"allOf": held} if held[1:] else held[0], root)

    required = [name for part in branch for name in _required(part)]
    names = dict.fromkeys([*(name for part in branch for name in part.get("properties") or ()), *required])
    schemas = {name: schema for name in names if (schema := schema_of(name)) is not None}
    if not schemas.keys() >= set(required):
        return None
    arguments = [Argument(name=name, schema=schema, required=name in required) for name, schema in schemas.items()]
    takes_others = any(part.get("additionalProperties", False) is not False for part in branch)
    return Form(arguments=arguments, others=schema_of(None) if takes_others else None)


def _standalone(schema: Schema, root: Schema) -> Schema:
    """`schema`, which is a part of `root`, with a copy of `root` for its references to point into."""

    def repointed(node: dict[str, Any]) -> dict[str, Any]:
        reference = node.get("$ref")
        inward = isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
        return node | {"$ref": f"{_ROOT}{node['$ref'][1:]}"} if inward else node

    if '"$ref"' not in json.dumps(schema, default=dict):
        return schema
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return json.loads(json.dumps({**schema, "$defs": {"parameters": whole}}, default=dict), object_hook=repointed)
