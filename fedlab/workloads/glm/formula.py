"""The formula language, in the notation of R and patsy.

A formula comes from the operator and is read at every site. So it has a parser of its own, which
hands nothing to Python's, and which stops at a limit before a product of sums can grow.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NoReturn

from fedlab.base.errors import InputError, suggest
from fedlab.data.names import number_name

from .expressions import FUNCTIONS, SITE, Expression

MAX_CHARACTERS = 5_000
MAX_TERMS = 200
MAX_ORDER = 5
"""The most factors of one interaction."""
MAX_DEPTH = 20
MAX_OPERATIONS = 100
"""In one factor."""

_TOKEN = re.compile(
    r"""\s*(?:
    (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<name>[^\W\d][\w.]*)
    |(?P<column>`[^`\0]+`)
    |(?P<text>"[^"\0]*"|'[^'\0]*')
    |(?P<symbol>\*\*|[<>=!]=|\S))""",
    re.VERBOSE,
)
_SYNONYMS = {"^": "**", "and": "&", "or": "|", "!": "not"}
_COMPARISONS = "<", "<=", ">", ">=", "==", "!="
_BINDING = ("|",), ("&",), _COMPARISONS, ("+", "-"), ("*", "/")
"""The operators of an expression, from the loosest to the tightest."""


@dataclass(frozen=True)
class Factor:
    """A column, or a function of columns."""

    name: str = field(compare=False)
    """As the formula writes it."""
    expression: Expression
    categorical: bool = False
    """Whether C() makes its numbers levels. Text is always levels."""
    reference: str | None = None
    """The level that the others are compared with. By default the first."""
    is_offset: bool = False

    @property
    def label(self) -> str:
        """The name without I(), C() and backticks."""
        is_wrapped = self.name.startswith(("I(", "C(")) and self.name.endswith(")")
        return (self.name[2:-1] if is_wrapped else self.name).replace("`", "")


Term = tuple[Factor, ...]
"""A product of factors. The empty one is the intercept."""


@dataclass(frozen=True)
class Formula:
    outcome: Factor | None
    terms: tuple[Term, ...]
    """Main effects first, then interactions by their order."""
    offsets: tuple[Factor, ...] = ()
    has_baseline: bool = False
    """Whether the model absorbs a constant without a coefficient for it, as Cox's does."""

    @property
    def factors(self) -> list[Factor]:
        """Those of the terms."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def has_intercept(self) -> bool:
        return () in self.terms


@lru_cache(maxsize=16)
def parse_formula(text: str) -> Formula:
    """`outcome ~ terms`, or the terms alone."""
    return _Parser(text).formula()


def parse_variable(text: str) -> Factor:
    """A setting that names a column, `site`, or a function of columns such as I(status == 2)."""
    if text.partition("(")[0] not in ("I", "C", *FUNCTIONS) or "(" not in text:
        return Factor(text, Expression("column", value=SITE if text == "site" else text.strip("`")))
    parser = _Parser(text)
    factor = parser.factor()
    parser.expect("")
    return factor


def term_name(term: Term) -> str:
    return ":".join(factor.name for factor in term) or "Intercept"


def columns_of(factors: Iterable[Factor]) -> list[str]:
    return list(dict.fromkeys(name for one in factors for name in one.expression.columns()))


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    start: int
    end: int


class _Parser:
    """Recursive descent. Outside a function, operators combine terms; inside one, numbers."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"it has more than {MAX_CHARACTERS:,} characters. Shorten it.")
        self._text, self._at, self._depth, self._operations = text, 0, 0, 0
        self._tokens = [*_tokens(text), _Token("end", "", len(text), len(text))]

    def formula(self) -> Formula:
        outcome = None
        if not self._take("~") and any(token.text == "~" for token in self._tokens):
            outcome = self.factor()
            if outcome.is_offset or not self._take("~"):
                self._fail("one column, or an expression inside I(), stands before ~")
        terms = self._sum([()])
        self.expect("")
        offsets = [term for term in terms if any(factor.is_offset for factor in term)]
        if any(len(term) > 1 for term in offsets):
            raise InputError("an offset cannot be part of an interaction. Add it with +.")
        terms = sorted((term for term in terms if term not in offsets), key=len)
        if outcome and any(outcome in term for term in terms):
            raise InputError(f"'{outcome.name}' stands on both sides of ~. Take it out of one.")
        return Formula(outcome, tuple(terms), tuple(term[0] for term in offsets))

    def _sum(self, terms: list[Term]) -> list[Term]:
        sign = self._take("+", "-") or "+"
        while sign:
            if self._take("0"):
                terms = _joined(terms, [()]) if sign == "-" else [term for term in terms if term]
            elif sign == "+":
                terms = _joined(terms, self._product())
            else:
                gone = {frozenset(term) for term in self._product()}
                terms = [term for term in terms if frozenset(term) not in gone]
            sign = self._take("+", "-")
        return terms

    def _product(self) -> list[Term]:
        terms = self._interaction()
        while self._take("*"):
            other = self._interaction()
            terms = _joined(terms, other, _crossed(terms, other))
        return terms

    def _interaction(self) -> list[Term]:
        terms = self._power()
        while self._take(":"):
            terms = _joined(_crossed(terms, self._power()))
        return terms

    def _power(self) -> list[Term]:
        terms = base = self._group()
        if not self._take("**"):
            return terms
        if len(base) == 1:
            self._fail("a power of a column goes inside I(), as in I(age ** 2)")
        if not (order := self._take(*map(str, range(1, MAX_ORDER + 1)))):
            self._fail(f"the order of interactions is a whole number up to {MAX_ORDER}")
        for _ in range(int(order) - 1):
            terms = _joined(terms, _crossed(terms, base))
        return terms

    def _group(self) -> list[Term]:
        if self._take("1"):
            return [()]
        if not self._take("("):
            return [(self.factor(),)]
        with self._nested():
            terms = self._sum([])
        self.expect(")")
        return terms

    def factor(self) -> Factor:
        first, self._operations = self._next, 0
        if first.kind not in ("name", "column"):
            self._fail("a column's name belongs here" + _HINTS.get(first.text, ""))
        reference, wrapper = None, first.text if self._is_call("C", "offset") else ""
        if wrapper:
            self._at += 2
            expression = self._expression()
            if wrapper == "C" and self._take(","):
                reference = self._reference()
            self.expect(")")
        else:
            expression = self._value()
        written = self._text[first.start : self._tokens[self._at - 1].end]
        name = " ".join(written.split())
        if not expression.columns():
            raise InputError(f"'{name}' uses no column. Take it out.")
        if reference is not None:
            name = name.rpartition(",")[0] + ")" if "," not in reference else name
        return Factor(name, expression, wrapper == "C", reference, wrapper == "offset")

    def _reference(self) -> str:
        """ref=LEVEL, or patsy's Treatment(LEVEL)."""
        if wrapped := self._is_call("Treatment"):
            self._at += 2
        if self._take("ref", "reference"):
            self.expect("=")
        elif not wrapped:
            self._fail('name the reference level, as in C(stage, ref="II")')
        sign = -1 if self._take("-") else 1
        if self._next.kind not in ("number", "text"):
            self._fail("a level is a number, or text in quotes")
        level = self._value().value
        if wrapped:
            self.expect(")")
        return level if isinstance(level, str) else number_name(sign * level)

    def _expression(self, level: int = 0) -> Expression:
        if level == len(_BINDING):
            return self._signed()
        compares = _BINDING[level] == _COMPARISONS
        if compares and self._take("not", "~"):
            with self._nested():
                return self._applied("not", self._expression(level))
        left = self._expression(level + 1)
        while operator := self._take(*_BINDING[level]):
            left = self._applied(operator, left, self._expression(level + 1))
            if compares and self._next.text in _COMPARISONS:
                self._fail("join two comparisons with &, as in I((age >= 40) & (age < 60))")
        return left

    def _signed(self) -> Expression:
        with self._nested():
            if self._take("-"):
                inner = self._signed()
                if inner.operation == "number":
                    return Expression("number", value=-inner.value)
                return self._applied("negative", inner)
            base = self._value()
            return self._applied("**", base, self._signed()) if self._take("**") else base

    def _value(self) -> Expression:
        token = self._next
        if self._is_call(token.text):
            name = token.text.removeprefix("np.")
            if name != "I" and name not in FUNCTIONS:
                known = ["I", *FUNCTIONS] if self._depth else ["C", "I", "offset", *FUNCTIONS]
                raise InputError(f"it cannot call '{name}' here. {suggest(name, known)}")
            self._at += 1
            inner = self._value()
            return inner if name == "I" else self._applied(name, inner)
        if self._take("("):
            inner = self._expression()
            self.expect(")")
            return inner
        if token.kind in ("symbol", "end"):
            self._fail("a column, a number or text in quotes belongs here")
        if token.kind == "number" and not math.isfinite(float(token.text)):
            self._fail("this number is too large")
        self._at += 1
        if token.kind == "number":
            return Expression("number", value=float(token.text))
        if token.kind == "name":
            return Expression("column", value=SITE if token.text == "site" else token.text)
        return Expression(token.kind, value=token.text[1:-1])

    def _applied(self, operation: str, *operands: Expression) -> Expression:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise InputError(f"a term has more than {MAX_OPERATIONS} operations. Simplify it.")
        return Expression(operation, operands)

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise InputError(f"it is nested more than {MAX_DEPTH} deep. Simplify it.")
        yield
        self._depth -= 1

    @property
    def _next(self) -> _Token:
        return self._tokens[self._at]

    def _is_call(self, *names: str) -> bool:
        token = self._next
        return (
            token.kind == "name" and token.text in names and self._tokens[self._at + 1].text == "("
        )

    def _take(self, *texts: str) -> str:
        """Pass the next token and return it, if it is one of these."""
        if (text := self._next.text) not in texts:
            return ""
        self._at += 1
        return text

    def expect(self, text: str) -> None:
        """The empty text stands for the end."""
        if self._next.text != text:
            wanted = f"'{text}'" if text else "+ or the end"
            self._fail(f"{wanted} belongs here" + _HINTS.get(self._next.text or "$", ""))
        self._take(text)

    def _fail(self, problem: str) -> NoReturn:
        start = self._next.start
        rest = self._text[start : start + 20].strip()
        place = f"at character {start + 1}, '{rest}'" if rest else "at its end"
        raise InputError(f"{place}: {problem}.")


_HINTS = {
    ".": ". List the columns one by one",
    "=": ". Compare with ==",
    "|": ". There are no random effects: add `site` as a term",
    **dict.fromkeys((*_COMPARISONS, "/", "&"), ". Arithmetic and comparisons go inside I()"),
}


def _tokens(text: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(text.rstrip()):
        kind = match.lastgroup or ""
        word = _SYNONYMS.get(match[kind], match[kind])
        yield _Token("symbol" if word in ("&", "|", "not") else kind, word, *match.span(kind))


def _crossed(left: list[Term], right: list[Term]) -> Iterator[Term]:
    return (tuple(dict.fromkeys(one + other)) for one in left for other in right)


def _joined(*groups: Iterable[Term]) -> list[Term]:
    """Each term once, whatever the order of its factors."""
    terms: dict[frozenset[Factor], Term] = {}
    for group in groups:
        for term in group:
            terms.setdefault(frozenset(term), term)
            if len(term) > MAX_ORDER:
                raise InputError(f"an interaction has more than {MAX_ORDER} factors. Simplify it.")
            if len(terms) > MAX_TERMS:
                raise InputError(f"it comes to more than {MAX_TERMS} terms. Take some out.")
    return list(terms.values())
