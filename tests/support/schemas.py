"""JSON schemas that are over a limit, by what is wrong with each."""

import functools


def holding(value):
    return {"type": "object", "properties": {"a": value}, "required": ["a"]}


def matching(pattern):
    return holding({"type": "string", "pattern": pattern})


def chain(length, link):
    """Definitions, each of which `link` makes from a reference to the next."""
    links = {f"d{number}": link({"$ref": f"#/$defs/d{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}


TOO_MUCH = {
    "long": holding({"const": "a" * 70_000}),
    "deep": functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(40), {}),
    "a chain of references": chain(1000, lambda following: following),
    "references that double": chain(14, lambda following: {"anyOf": [following, following]}),
    "a big enum": holding({"enum": list(range(5000))}),
    "many properties": {"type": "object", "properties": {f"p{number}": {} for number in range(1000)}},
    "many items": holding({"type": "array", "minItems": 10**9}),
    "a long string": holding({"type": "string", "maxLength": 10**6}),
    "a huge repetition": matching("^a{1000000000}$"),
    "repetitions that multiply": matching("^((a{1,50}){1,50}){1,50}$"),
    "a deep pattern": matching("^" + "(" * 100 + "a" + ")" * 100 + "$"),
    "a long pattern": matching("^" + "a?" * 1000 + "$"),
    "a pattern that matches in many ways": matching("^(.*){1,100}$"),
    "ranges within ranges": matching("^(.{0,30}){0,20}$"),
    "a repetition of nothing": matching("^(){999999999}$"),
    "an empty alternative, repeated": matching("^(a|){400}$"),
    "repeats within repeats": matching("^((((a|a)+)+)+)+$"),
    "many alternatives": matching("^(" + "|".join("." * 240) + ")+$"),
    "alternatives that overlap": matching("^(.|.|.)+$"),
    "a long key": {"type": "object", "properties": {"k" * 30_000: {}}},
    "a reference to itself": {
        "$ref": "#/$defs/a",
        "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}},
    },
    "a broken pattern": matching("^(a$"),
    "a reference to nothing": {"$ref": "#/$defs/none"},
    "a reference to a file": {"$ref": "other.json"},
    "an unknown type": {"type": "text"},
}
