"""Random expressions, each with a plain-Python function for its value, which is None if missing."""

import math
import operator

VARIABLES = {
    "x": "number",
    "y": "number",
    "a": "boolean",
    "b": "boolean",
    "grade": ["I", "II", "III"],
}

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
          "==": operator.eq, "!=": operator.ne}  # fmt: skip
_GRADE = ("grade", lambda patient: patient["grade"])
_FUNCTIONS = {
    "abs": abs,
    "log": math.log,
    "sqrt": math.sqrt,
    "round": lambda x: math.floor(round(x, 6) + 0.5),
}


def random_values(rng):
    values = {
        "x": rng.randint(-6, 6) / 2,
        "y": rng.randint(-30, 30) / 10,
        "a": rng.random() < 0.5,
        "b": rng.random() < 0.5,
        "grade": rng.choice(VARIABLES["grade"]),
    }
    return {name: None if rng.random() < 0.15 else value for name, value in values.items()}


def _strict(text, function, *parts):
    """Missing if any part is, or if the arithmetic is undefined."""

    def value(patient):
        args = [part(patient) for _, part in parts]
        try:
            return None if None in args else function(*args)
        except (ValueError, ZeroDivisionError):
            return None

    return text.format(*(f"({text})" for text, _ in parts)), value


def _choice(rng, depth, branch):
    (test, holds), (yes, first), (no, second) = (
        condition(rng, depth),
        branch(rng, depth),
        branch(rng, depth),
    )

    def value(patient):
        return {True: first, False: second, None: lambda _: None}[holds(patient)](patient)

    return f"({yes}) if ({test}) else ({no})", value


def number(rng, depth):
    if depth == 0:
        name = rng.choice(["x", "y", "a", "-1", "0", "0.5", "2"])
        return name, lambda patient: patient[name] if name in patient else float(name)
    depth -= 1
    first, second = number(rng, depth), number(rng, rng.randint(0, depth))
    symbol, function = rng.choice(list(_ARITHMETIC)), rng.choice(list(_FUNCTIONS))
    return rng.choice(
        [
            lambda: _strict(f"{{}} {symbol} {{}}", _ARITHMETIC[symbol], first, second),
            lambda: _strict(function + "{}", _FUNCTIONS[function], first),
            lambda: _strict("min({}, {})", min, first, second),
            lambda: _strict("max({}, {}, 1)", lambda *args: max(*args, 1), first, second),
            lambda: _strict("-{} ** 2", lambda x: -x * x, first),
            lambda: _strict("{} ** 0", lambda x: 1, first),
            lambda: _strict("3 * {}", lambda x: 3 * x, condition(rng, depth)),
            lambda: _choice(rng, depth, number),
        ]
    )()


def _level(rng, depth):
    return rng.choice([_GRADE, ("'III'", lambda p: "III")])


def _joined(word, first, second):
    decides = word == "or"

    def value(patient):
        found = [first[1](patient), second[1](patient)]
        return decides if decides in found else None if None in found else not decides

    return f"({first[0]}) {word} ({second[0]})", value


def condition(rng, depth):
    if depth == 0:
        name = rng.choice(["a", "b"])
        return name, lambda patient: patient[name]
    depth -= 1
    symbol, left = rng.choice(list(_ORDER)), number(rng, depth)
    test = _ORDER[symbol]
    return rng.choice(
        [
            lambda: _strict(
                f"{{}} {symbol} {{}}",
                lambda x, y: test(round(x - y, 6), 0),
                left,
                number(rng, depth),
            ),
            lambda: _strict(f"{{}} {symbol} 'II'", lambda g: test(g, "II"), _GRADE),
            lambda: _strict("{} == 'III'", lambda g: g == "III", _choice(rng, depth, _level)),
            lambda: _strict("-1 < {} <= 2", lambda x: -1 < round(x, 6) <= 2, left),
            lambda: _strict("{} not in [0, 2]", lambda x: round(x, 6) not in (0, 2), left),
            lambda: _strict("not {}", operator.not_, condition(rng, depth)),
            lambda: (f"missing({left[0]})", lambda patient: left[1](patient) is None),
            lambda: _joined("and", condition(rng, depth), condition(rng, depth)),
            lambda: _joined("or", condition(rng, depth), condition(rng, depth)),
            lambda: _choice(rng, depth, condition),
        ]
    )()
