"""Symbolic differentiation and compilation of custom losses.

A formula is traced by calling it with `Expression` objects instead of numbers. Every operation on
an expression returns another one that records it. The resulting graph is differentiated, converted
to Python source and compiled.
"""

import functools
import math
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np

from briskboost.jit.decorators import jitable
from briskboost.jit.math import MAX_EXPONENT, exp, log

_MAX_BRANCH_DEPTH = 10

Operand = Any  # An Expression or a float.


class Expression:
    """A node of the expression graph.

    `code` is a format string with a placeholder for each of `inputs`. `partials(*inputs, self)`
    returns the partial derivative with respect to each input.
    """

    def __init__(self, code: str, inputs: tuple[Operand, ...] = (), partials: Any = None) -> None:
        if not all(isinstance(operand, Expression | Real) for operand in inputs):
            raise TypeError("a formula can combine only numbers")
        self.code, self.partials = code, partials
        self.inputs = [
            operand if isinstance(operand, Expression) else float(operand) for operand in inputs
        ]

    @functools.cached_property
    def derivative(self) -> Operand:
        """The derivative with respect to RAW, by the chain rule."""
        if self is RAW:
            return 1.0
        if self.code == _SELECT_CODE:
            return where(self.inputs[1], *map(differentiate, self.inputs[::2]))
        input_derivatives = list(map(differentiate, self.inputs))
        if all(_is_constant(derivative, 0) for derivative in input_derivatives):
            return 0.0
        return sum(map(_multiply, self.partials(*self.inputs, self), input_derivatives))

    def __bool__(self) -> bool:
        if (decision := next(_BRANCH_DECISIONS.get(), None)) is None:
            raise SymbolicBranch(self)
        return decision

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Operand) -> Operand:
        return FUNCTIONS[ufunc.__name__](*inputs) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Operand:
        return FUNCTIONS[function.__name__](*inputs, **options)


class SymbolicBranch(BaseException):
    """Raised when a branch tests an expression. Not an Exception, so no formula catches it."""


_BRANCH_DECISIONS: ContextVar[Iterator[bool]] = ContextVar("branch_decisions")
"""The truth values that the next tested expressions return."""
# A stable log loss has two nondifferentiable points at zero that cancel. The shift evaluates both
# from the same side.
TARGET, RAW = Expression("1.0 * target"), Expression("raw + 1e-300")
_SELECT_CODE = "{} if {} else {}"


def differentiate(operand: Operand) -> Operand:
    return operand.derivative if isinstance(operand, Expression) else 0.0


def _is_constant(operand: Operand, number: float) -> bool:
    return not isinstance(operand, Expression) and operand == number


def _make_operation(code: str, partials: Any) -> Callable[..., Operand]:
    return lambda *inputs: Expression(code, inputs, partials)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
    if not isinstance(if_true, Expression) and _is_constant(if_false, if_true):
        return if_true
    return Expression(_SELECT_CODE, (if_true, condition, if_false))


def _add(a: Operand, b: Operand) -> Operand:
    if _is_constant(a, 0):
        return b
    if _is_constant(b, 0):
        return a
    return Expression("{} + {}", (a, b), lambda *_: (1, 1))


def _multiply(a: Operand, b: Operand) -> Operand:
    if _is_constant(a, 0) or _is_constant(b, 0):
        return 0.0
    if not (isinstance(a, Expression) or isinstance(b, Expression)):
        return a * b
    if _is_constant(a, 1):
        return b
    if _is_constant(b, 1):
        return a
    return Expression("{} * {}", (a, b), lambda a, b, _: (b, a))


def _divide(a: Operand, b: Operand) -> Operand:
    return _multiply(a, _reciprocal(b) if isinstance(b, Expression) else 1 / b)


def _power(a: Operand, b: Operand) -> Operand:
    if isinstance(b, Expression):
        return _exp(b * _log(a))
    if b == int(b) and abs(b) <= 16:
        product = functools.reduce(_multiply, [a] * abs(int(b)), 1.0)
        return product if b >= 0 else _reciprocal(product)
    return Expression(
        "exp({1} * log({0})) if {0} > 0 else {2}",
        (a, b, _power_of_nonpositive(a, b)),
        _compute_power_partials,
    )


def _power_of_nonpositive(a: Operand, b: float) -> Operand:
    return where(a == 0, 0.0 if b > 0 else math.inf, math.nan)


def _compute_power_partials(a: Operand, b: float, *_: Operand) -> tuple[Operand, ...]:
    return b * _power(a, b - 1), 0, 0


def _logaddexp(a: Operand, b: Operand) -> Operand:
    return where(a > b, a, b) + _log(1 + _exp(where(a > b, b - a, a - b)))


def _make_comparison(symbol: str) -> Callable[..., Expression]:
    return _make_operation(f"1.0 if {{}} {symbol} {{}} else 0.0", lambda *_: (0, 0))


_reciprocal = _make_operation("1.0 / {}", lambda x, y: [-(y * y)])
# `exp` and `log` never return inf or NaN, which would hide an overflow in the formula.
_exp = _make_operation(f"exp({{0}}) if {{0}} < {MAX_EXPONENT} else {{0}} * inf", lambda x, y: [y])
_log = _make_operation(
    "log({0}) if {0} > 0 else -inf if {0} == 0 else nan", lambda x, y: [_reciprocal(x)]
)
_tanh = _make_operation("1.0 - 2.0 / (exp(2.0 * {}) + 1.0)", lambda x, y: [1 - y * y])
_sin: Any = _make_operation("math.sin({})", lambda x, y: [_cos(x)])
_cos: Any = _make_operation("math.cos({})", lambda x, y: [-_sin(x)])
_erf = _make_operation("math.erf({})", lambda x, y: [2 / math.sqrt(math.pi) * _exp(-x * x)])

# Keyed by NumPy's names. _ALIASES adds the names that differ in math and scipy.special.
FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "add": _add,
    "subtract": _make_operation("{} - {}", lambda *_: (1, -1)),
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "less": _make_comparison("<"),
    "less_equal": _make_comparison("<="),
    "greater": _make_comparison(">"),
    "greater_equal": _make_comparison(">="),
    "equal": _make_comparison("=="),
    "not_equal": _make_comparison("!="),
    "negative": _make_operation("-{}", lambda *_: [-1]),
    "absolute": _make_operation("abs({})", lambda x, y: [where(x < 0, -1.0, 1.0)]),
    "sign": lambda x: (x > 0) - (x < 0),
    "square": lambda x: x * x,
    "sqrt": _make_operation("math.sqrt({})", lambda x, y: [0.5 * _reciprocal(y)]),
    "exp": _exp,
    "expm1": lambda x: _exp(x) - 1,
    "log": _log,
    "log1p": lambda x: _log(1 + x),
    "log2": lambda x: _log(x) / math.log(2),
    "log10": lambda x: _log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "sinh": lambda x: (_exp(x) - _exp(-x)) / 2,
    "cosh": lambda x: (_exp(x) + _exp(-x)) / 2,
    "tanh": _tanh,
    "sin": _sin,
    "cos": _cos,
    "arctan": _make_operation("math.atan({})", lambda x, y: [_reciprocal(1 + x * x)]),
    "maximum": lambda a, b: where(a > b, a, b),
    "minimum": lambda a, b: where(a < b, a, b),
    "clip": lambda x, low, high: where(x < low, low, where(x > high, high, x)),
    "where": where,
    "ones_like": lambda x: 1.0,
    "erf": _erf,
    "expit": lambda x: 0.5 + 0.5 * _tanh(0.5 * x),
    # For targets only: it has no derivative here.
    "gammaln": _make_operation("math.lgamma({})", None),
}
_ALIASES = {"fabs": "absolute", "pow": "power", "atan": "arctan", "lgamma": "gammaln"}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}

_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal",
    "ne": "not_equal", "neg": "negative", "abs": "absolute", "and": "multiply", "or": "maximum",
}  # fmt: skip
for _operator, _name in _OPERATORS.items():
    setattr(Expression, f"__{_operator}__", FUNCTIONS[_name])
    setattr(Expression, f"__r{_operator}__", lambda b, a, name=_name: FUNCTIONS[name](a, b))


def generate_source(outputs: list[Operand]) -> str:
    """Return the source of a scalar function `formula` that returns `outputs`.

    Common subexpressions are computed once.
    """
    names_by_code: dict[str, str] = {}
    names_by_id: dict[int, str] = {}

    def assign_name(operand: Any) -> str:
        if not isinstance(operand, Expression):
            return f"({float(operand)!r})"
        if id(operand) not in names_by_id:
            code = operand.code.format(*map(assign_name, operand.inputs))
            names_by_id[id(operand)] = names_by_code.setdefault(code, f"step{len(names_by_code)}")
        return names_by_id[id(operand)]

    output_names = ", ".join(map(assign_name, outputs))
    lines = [f"{name} = {code}" for code, name in names_by_code.items()] + [
        f"return {output_names}"
    ]
    return "def formula(target, raw, parameter):\n    " + "\n    ".join(lines)


def trace(function: Callable[..., Any]) -> list[Operand]:
    """Return the outputs of `function(target, raw)`. Raise on an unsupported operation."""
    return _trace_branches(_make_traceable(function), [])


def _trace_branches(function: Callable[..., Any], decisions: list[bool]) -> list[Operand]:
    """Trace `function` with `decisions` for its first branches, and both sides of the next."""
    if len(decisions) > _MAX_BRANCH_DEPTH:
        raise ValueError("the formula has too many branches, or loops on its arguments")
    token = _BRANCH_DECISIONS.set(iter(decisions))
    try:
        results = function(TARGET, RAW)
        return list(results) if isinstance(results, tuple | list) else [results]
    except SymbolicBranch as branch:
        branches = (_trace_branches(function, [*decisions, decision]) for decision in (True, False))
        return [where(branch.args[0], *pair) for pair in zip(*branches, strict=True)]
    finally:
        _BRANCH_DECISIONS.reset(token)


def _make_traceable(value: Any) -> Any:
    """Wrap `value` so that its calls to `math`, which requires floats, accept expressions."""
    value = getattr(value, "py_func", value)  # What `numba.njit` wraps.
    if value is math:
        return types.SimpleNamespace(**{name: _make_traceable(v) for name, v in vars(math).items()})
    if isinstance(value, types.BuiltinFunctionType) and value.__module__ == "math":
        return lambda *inputs: (
            FUNCTIONS[value.__name__] if any(isinstance(x, Expression) for x in inputs) else value
        )(*inputs)
    if isinstance(value, functools.partial):
        return functools.partial(_make_traceable(value.func), *value.args, **value.keywords)
    if isinstance(value, types.FunctionType):
        return lambda *inputs, **options: _copy_traceable(value)(*inputs, **options)
    return value


def _copy_traceable(function: types.FunctionType) -> Callable[..., Any]:
    code, namespace = function.__code__, function.__globals__
    namespace = namespace | {
        name: _make_traceable(namespace[name]) for name in code.co_names if name in namespace
    }
    cells = [
        types.CellType(_make_traceable(cell.cell_contents)) for cell in function.__closure__ or ()
    ]
    function_copy = types.FunctionType(code, namespace, None, function.__defaults__, tuple(cells))
    function_copy.__kwdefaults__ = function.__kwdefaults__
    return function_copy


@functools.cache
def compile_source(source: str) -> Callable[..., Any]:
    """Return the jitable function for `source`. Equal formulas share it, and its kernels."""
    names = {"exp": exp, "log": log, "math": math, "inf": np.inf, "nan": np.nan}
    scope: dict[str, Any] = names | {"__name__": "traced"}
    exec(source, scope)  # `source` has only operation templates and numbers.
    return jitable(scope["formula"])
