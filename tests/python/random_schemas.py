"""Seeded random JSON Schemas that use every keyword that can be enforced."""

import random

NAMES = ["a", "b", "kind", "é", "x-1", "a_b"]
ODD_NAMES = [*NAMES, "", 'q"\\', "two words", "\n😀"]
VALUES = [None, True, False, 0, -7, 2.5, "", "a", "12", "null", 'é"\n', [], [1, "a"], {"a": [None]}]
FORMATS = ["date", "time", "date-time", "email", "ipv4", "ipv6", "uuid", "uri", "uri-reference"]
BOUNDS = [-1000, -12, -1.5, -0.001, 0, 0.1, 1, 2.25, 7, 99, 100, 12345.678, 2**53]

# Python reads these as ECMAScript does, on all but texts that end in a line end.
PATTERNS = [
    "^[a-c]{2,5}$",
    "^(ab|c)*[0-9]?$",
    "^[0-9]{3}-[A-Z]$|^é+$",
    "^a",
    "[0-9]$",
    '^[^a\\n]{1,3}["\\\\]$',
    "^(?!a)(?=.*1)[a1-3]{1,6}$",
    "^[\\u0400-\\u04ff😀-😎]{1,4}\\t$",
]


def some(r, **makers):
    """Each keyword with a chance of a third."""
    return {name: make() for name, make in makers.items() if r.random() < 1 / 3}


def number(r):
    low, high = sorted(r.sample(BOUNDS, 2))
    limits = {
        r.choice(["minimum", "exclusiveMinimum"]): lambda: low,
        r.choice(["maximum", "exclusiveMaximum"]): lambda: high,
        # The judge divides doubles, which is exact only for these.
        "multipleOf": lambda: r.choice([2, 3, 7, 100, 0.5, 0.25]),
    }
    return {"type": r.choice(["integer", "number"]), **some(r, **limits)}


def string(r):
    if r.random() < 0.2:
        return {"type": "string", "format": r.choice(FORMATS)}
    keywords = some(
        r,
        minLength=lambda: r.randrange(4),
        maxLength=lambda: r.choice([3, 4, 9, 40]),
        pattern=lambda: r.choice(PATTERNS),
    )
    return {"type": "string", **keywords}


def array(r, inner):
    keywords = some(
        r,
        prefixItems=lambda: [inner() for _ in range(r.randint(1, 2))],
        minItems=lambda: r.randrange(3),
        maxItems=lambda: r.randint(2, 4),
    )
    return {"type": "array", "items": inner(), **keywords}


def record(r, inner, names):
    chosen = r.sample(names, r.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: inner() for name in chosen},
        "required": r.sample(chosen, r.randint(0, len(chosen))),
        "additionalProperties": r.choice([False, False, True, inner()]),
        **some(
            r,
            minProperties=lambda: r.randint(0, min(2, len(chosen))),
            maxProperties=lambda: r.randint(3, 5),
        ),
        **r.choice(
            [
                {"patternProperties": {"^a": inner(), "^[a-c]{2}_": inner()}},
                {"propertyNames": {"maxLength": 4}},
                {"dependentRequired": {chosen[-1]: [r.choice(names)]}},
                {"dependentSchemas": {chosen[0]: {"maxProperties": 2}}},
                *[{}] * 6,
            ]
        ),
    }


def scalar(r):
    makers = [
        *[number, string] * 3,
        lambda r: {"type": r.sample(["null", "boolean", "integer", "string"], 2)},
        lambda r: {"enum": r.sample(VALUES, 4)},
        lambda r: {"const": r.choice(VALUES)},
    ]
    return r.choice(makers)(r)


def subschema(r, depth, names):
    def inner():
        return subschema(r, depth - 1, names)

    if depth == 0 or r.random() < 0.2:
        return scalar(r)
    # Parts of one kind overlap, which is what makes the combinations hard.
    alike = r.choice([lambda: number(r), lambda: record(r, lambda: scalar(r), names[:4]), inner])
    makers = [
        *[lambda: record(r, inner, names), lambda: array(r, inner)] * 3,
        lambda: {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        lambda: {"$ref": "#/$defs/shared"},
        lambda: {r.choice(["anyOf", "oneOf", "oneOf", "allOf"]): [alike(), alike()]},
        lambda: {"allOf": [alike()], "not": alike()},
        lambda: {"allOf": [alike()], "if": alike(), "then": alike(), "else": alike()},
    ]
    return r.choice(makers)()


def random_schema(seed, names=ODD_NAMES):
    """An object, as a tool's parameters are. Nothing may satisfy it, but that is rare."""
    r = random.Random(seed)
    return {**record(r, lambda: subschema(r, 2, names), names), "$defs": {"shared": scalar(r)}}
