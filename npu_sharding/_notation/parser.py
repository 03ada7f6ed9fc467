"""Text to `Pattern`. The grammar is in docs/notation.md."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import replace
from typing import NamedTuple

from .._errors import SpecError, point_at
from .pattern import ANY, Axis, Collective, Operand, Pattern, Span, item_name

MAX_LENGTH = 16_384
_TOKEN = re.compile(r"->|\.\.\.|(?:grad|alias|ones)\s*\(|[A-Za-z0-9_]+|\S")
_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")
_EXAMPLE = "'x: b d, w: d -> y: b d'"


class _Token(NamedTuple):
    text: str  # empty at the end of the input
    span: Span


class _Parser:
    """A recursive-descent parser. Each method named after a part of the grammar consumes one."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise SpecError(f"expected a string such as {_EXAMPLE}, got {type(text).__name__}.")
        if len(text) > MAX_LENGTH:
            raise SpecError(
                f"the pattern has {len(text)} characters, and the limit is {MAX_LENGTH}. "
                "Describe a whole list with one operand, and many dims with one '*run'."
            )
        self.text = text
        self.tokens = [_Token("".join(m[0].split()), m.span()) for m in _TOKEN.finditer(text)]
        self.tokens.append(_Token("", (len(text), len(text))))
        self.at = 0

    @property
    def next(self) -> str:
        return self.tokens[self.at].text

    def span_from(self, first: int) -> Span:
        """Return the span from token `first` to the last token that was consumed."""
        return self.tokens[first].span[0], self.tokens[self.at - 1].span[1]

    @property
    def after_next(self) -> str:
        return self.tokens[min(self.at + 1, len(self.tokens) - 1)].text

    def take(self, text: str) -> bool:
        """Consume the next token if it is `text`, and return whether it was."""
        if self.next != text:
            return False
        self.at += 1
        return True

    def fail(self, wanted: str, fix: str) -> SpecError:
        found = f"'{self.next[:40]}'" if self.next else "the end"
        problem = f"expected {wanted}, found {found}."
        # A Chinese input method types a full-width comma or colon, which looks like the ASCII one.
        normalized = unicodedata.normalize("NFKC", self.next)
        if normalized != self.next and normalized.isascii():
            name = unicodedata.name(self.next[0], "").lower()
            fix = f"That is a {name}. Type the ASCII '{normalized}' in its place."
        return point_at(self.text, self.tokens[self.at].span, problem, fix)

    def expect(self, text: str, fix: str) -> None:
        if not self.take(text):
            raise self.fail(f"'{text}'", fix)

    def at_name(self) -> bool:
        return self.next.isascii() and self.next.isidentifier()

    def at_number(self) -> bool:
        return self.next.isascii() and self.next.isdigit() and len(self.next) < 19

    def name(self, wanted: str, fix: str) -> str:
        if not self.at_name():
            raise self.fail(wanted, fix)
        self.at += 1
        return self.tokens[self.at - 1].text

    def number(self) -> int:
        if not self.at_number():
            raise self.fail("a number", "Write an item of a list as 'x[0]'.")
        self.at += 1
        return int(self.tokens[self.at - 1].text)

    def factor(self) -> str | int:
        if self.at_number():
            return self.number()
        if self.take(ANY):
            return ANY
        if self.next == "...":
            raise self.fail("a dim", "Name the run of dims: write '*b' for '...'.")
        return self.name("a dim", "Write a dim as d, 8, ?, *b, #b, *#b, (n d) or ones(n).")

    def block(self) -> tuple[str | int, ...]:
        """Parse `/64`, `/block_size` or `/(2 block_size)`, if that comes next."""
        fix = "Write a block as 'k/64', 'k/block_size' or 'k/(2 block_size)'."

        def factor() -> str | int:
            if self.at_number() and int(self.next) > 0:
                return self.number()
            return self.name("a positive number or an argument's name", fix)

        if not self.take("/"):
            return ()
        if not self.take("("):
            return (factor(),)
        factors = [factor()]
        while not self.take(")"):
            factors.append(factor())
        return tuple(factors)

    def axis(self) -> Axis:
        first = self.at
        if self.take("ones("):
            self.take("*")
            name = self.name("a dim's name", "Write 'ones(n)'.")
            self.expect(")", "'ones' takes one name: write 'ones(n)'.")
            return Axis("ones", (name,), False, self.span_from(first))
        broadcast = self.take("#")
        if self.take("*"):
            broadcast = self.take("#") or broadcast
            name = ANY if self.take(ANY) else self.name("the run's name", "Write '*b' or '*?'.")
            return Axis("run", (name,), broadcast, self.span_from(first))
        packed = self.take("(")
        factors = [self.factor()]
        while packed and (self.at_name() or self.at_number() or self.next == ANY):
            factors.append(self.factor())
        if packed:
            self.expect(")", "A packed dim holds names and numbers between spaces: '(n 2 d)'.")
        is_one_name = len(factors) == 1 and isinstance(factors[0], str) and factors[0] != ANY
        block = self.block() if is_one_name else ()
        at = self.name("an argument's name", "Write 'h@dim'.") if self.take("@") else ""
        return Axis("dim", tuple(factors), broadcast, self.span_from(first), at, block=block)

    def axes(self) -> tuple[Axis, ...]:
        axes: list[Axis] = []
        in_brackets = False  # between '<' and '>', which a shape may have once
        while self.next not in (",", "->", "|", ""):
            had_brackets = any(axis.arranged for axis in axes)
            if not had_brackets and self.take("<"):
                in_brackets = True
            elif self.next in (":", "grad("):
                raise self.fail("a dim", "Put a comma between two tensors.")
            elif self.next == "/":
                raise self.fail("a dim", "Only a single named dim has blocks, as in 'k/64'.")
            axes.append(replace(self.axis(), arranged=in_brackets))
            if in_brackets and self.take(">"):
                in_brackets = False
        if in_brackets:
            raise self.fail("'>'", "Close the dims that layouts= arranges: '<b s n d>'.")
        return tuple(axes)

    def reference(self) -> tuple[str, int | None]:
        """Parse `x` or `x[0]`."""
        name = self.name("a tensor's name", f"A pattern reads like {_EXAMPLE}.")
        if not self.take("["):
            return name, None
        index = self.number()
        self.expect("]", "Write an item of a list as 'x[0]'.")
        return name, index

    def source(self) -> str:
        """Parse what follows `grad(` or `alias(`."""
        name = item_name(*self.reference())
        self.expect(")", "Name one input between the brackets, as in 'grad(x)'.")
        return name

    def head(self) -> Operand:
        """Parse an operand up to its '|'."""
        if self.take("grad("):
            source = self.source()
            return Operand(f"grad({source})", role="grad", source=source)
        name, index = self.reference()
        optional = self.take("?")
        if self.next in (",", "->", ""):
            return Operand(name, index, role="bare")
        self.expect(":", f"Put a colon between a tensor's name and its dims: '{name}: b d'.")
        if self.take("grad("):
            return Operand(name, index, optional, role="grad", source=self.source())
        if self.take("alias("):
            return Operand(name, index, optional, role="alias", source=self.source())
        if self.take("-"):
            return Operand(name, index, optional, (Axis("run", (ANY,)),), "unused")
        return Operand(name, index, optional, self.axes())

    def operand(self) -> Operand:
        first = self.at
        # 'each' is also a legal name for a tensor. It is the keyword only if a name follows.
        after = self.after_next
        each = (after.isidentifier() or after == "grad(") and self.take("each")
        operand = self.head()
        dims = self.reductions()
        collective = self.collective()
        return replace(
            operand,
            sums=tuple(dims["sum"]),
            sames=tuple(dims["same"]),
            maxes=tuple(dims["max"]),
            mins=tuple(dims["min"]),
            span=self.span_from(first),
            each=each,
            collective=collective,
        )

    def reductions(self) -> dict[str, list[str]]:
        """Parse `| sum b | same n`, and return the dims that follow each word."""
        dims: dict[str, list[str]] = {"sum": [], "same": [], "max": [], "min": []}
        fix = "Write '| sum b', '| max b', '| min b' or '| same b'."
        has_more = self.after_next not in _COLLECTIVES and self.take("|")
        while has_more:
            if self.next not in dims:
                raise self.fail("'sum', 'max', 'min' or 'same'", fix)
            names = dims[self.name("", "")]
            while True:  # 'max' and 'min' are legal names of dims, so those need their own '|'
                self.take("*")
                names.append(self.name("a split dim", fix))
                if self.next in ("sum", "same") or not (self.at_name() or self.next == "*"):
                    break
            has_more = self.next in ("sum", "same") or (
                self.after_next not in _COLLECTIVES and self.take("|")
            )
        return dims

    def collective(self) -> Collective | None:
        """Parse `| all_gather m @hcom(world_size)`, if that comes next."""
        if not self.take("|"):
            return None
        fix = "Write '| all_gather m @hcom', '| reduce_scatter m @hcom' or '| all_reduce @hcom'."
        kind = self.name("a collective", fix)
        dim = "" if kind == "all_reduce" else self.name("a dim", fix)
        self.expect("@", fix)
        group, size = self.name("an argument's name", fix), ""
        if self.take("("):
            fix = "Name the argument that holds the number of ranks: '@hcom(world_size)'."
            size = self.name("an argument's name", fix)
            self.expect(")", fix)
        if self.next == "|":
            raise self.fail("the end of the tensor", "Write its one collective last.")
        return Collective(kind, dim, group, size)

    def operands(self, end: str) -> tuple[Operand, ...]:
        found = []
        while self.next not in (end, ""):
            found.append(self.operand())
            if not self.take(","):
                break
        return tuple(found)

    def finish(self, fix: str) -> None:
        if self.next:
            raise self.fail("the end", fix)


def parse(text: str) -> Pattern:
    """Raise `SpecError`, with the place and the fix, for text that is no pattern."""
    parser = _Parser(text)
    inputs = parser.operands("->")
    parser.expect("->", f"Put commas between tensors, and '->' before the outputs: {_EXAMPLE}.")
    outputs = parser.operands("")
    parser.finish("Put commas between the outputs, and write '->' once.")
    return Pattern(inputs, outputs)


def parse_shape(text: str) -> tuple[Axis, ...]:
    """Parse the dims of a `sizes=` entry or of a body's all-reduce."""
    parser = _Parser(text)
    axes = []
    while parser.next:
        axes.append(parser.axis())
    return tuple(axes)


def parse_names(text: str) -> tuple[dict[str, Span], dict[str, Span] | None]:
    """Parse `split=` or a `linear=` group: the names before '->' and, if it is there, after."""
    parser = _Parser(text)

    def names() -> dict[str, Span]:
        found = {}
        while parser.next not in ("->", ""):
            first = parser.at
            parser.take("*")
            is_grad = parser.take("grad(")
            name = f"grad({parser.source()})" if is_grad else item_name(*parser.reference())
            name = str(Axis("dim", (name,), block=parser.block()))
            while parser.take("+"):
                other = parser.name("a dim", "Write 's+t' for two dims that split together.")
                name += "+" + str(Axis("dim", (other,), block=parser.block()))
            found[name] = parser.span_from(first)
            parser.take(",")
        return found

    before = names()
    after = names() if parser.take("->") else None
    parser.finish("Write '->' once.")
    return before, after
