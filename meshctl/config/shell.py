"""As much of bash as it takes to read a job script without running it."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
OPERATOR = re.compile(r"\n|;;?|&&|\|[|&]?|[0-9&]?(?:<<[<-]?|>>|[<>]&?)|[&()]")
TESTS = ("[", "[[", "test")

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_NESTING = {'"': '"', "`": "`", "$(": ")", "${": "}", "=(": ")", "(": ")"}
_BLOCKS = {"if": "fi", "case": "esac", "{": "}", "(": ")"}
_BLOCKS |= dict.fromkeys(("for", "while", "until"), "done")
BEFORE_A_COMMAND = ("\n", ";", ";;", "&", "&&", "||", "|", "(", ")", "{", "then", "do", "else")
_PREPARATIONS = ("cd", "source", ".", "module", "conda", "export", "mkdir")
_SIMPLE_EXPANSION = re.compile(r"\$(?:[A-Za-z_]\w*|[0-9@*#?$!])")
_FIRST_MARK = 0xF0000  # Unicode's private use planes
_MAX_VALUE = 1 << 16
# While a word is expanded, these stand between its fields, and in a field to keep it if empty.
_BREAK, _KEEP = "\0", "\1"


@dataclass(frozen=True)
class Statement:
    """A command, a pipeline or a whole block, as typed."""

    line: int
    text: str
    tokens: tuple[str, ...]

    @property
    def words(self) -> tuple[str, ...]:
        """Its tokens up to the first operator or redirection."""
        ends = (i for i, token in enumerate(self.tokens) if OPERATOR.fullmatch(token))
        return self.tokens[: next(ends, None)]

    @property
    def assignments(self) -> list[re.Match[str]]:
        """Empty unless it does nothing but set variables."""
        words = self.tokens[1:] if self.tokens[0] == "export" else self.tokens
        found = [match for word in words if (match := ASSIGNMENT.fullmatch(word))]
        return found if len(found) == len(words) or self.tokens[0] == "export" else []

    @property
    def sets(self) -> set[str]:
        """The variables that it may set."""
        named = re.findall(r"\b(?:for|read(?: -\w+)*|unset) (\w+)", " ".join(self.tokens))
        return {match[1] for match in map(ASSIGNMENT.fullmatch, self.tokens) if match} | {*named}


def names_in(source: str) -> set[str]:
    """The variables that `source` may read."""
    arithmetic = " ".join(re.findall(r"\(\(.*\)\)|^export [\w ]+$", source, re.MULTILINE))
    return {*re.findall(r"\$\{?[#!]?([A-Za-z_]\w*)", source), *re.findall(r"\w+", arithmetic)}


def statements(source: str) -> Iterator[Statement]:
    """Raises ValueError, whose text starts with a line number, if something is left open."""
    tokens: list[str] = []
    closers: list[str] = []
    first = last = 0
    for token, start, end in _tokens(source + "\n"):
        # `cd x && y` is two steps, of which each must succeed.
        is_step = token == "&&" and tokens and tokens[0] in _PREPARATIONS and "||" not in tokens
        if not tokens and token in ("\n", ";", "&"):
            continue
        if token == "\n" and tokens[-1] in ("&&", "||", "|"):
            continue
        if not closers and (token in ("\n", ";", "&") or is_step):
            if token == "&" or end - start > len(token):  # the line's end has a here-document
                last = end
            yield Statement(_line(source, first), source[first:last].rstrip(), tuple(tokens))
            tokens = []
            continue
        if token in ("(", ")", "{") or not tokens or tokens[-1] in BEFORE_A_COMMAND:
            if token in _BLOCKS:
                closers.append(_BLOCKS[token])
            elif closers[-1:] == [token]:
                closers.pop()
        if not tokens:
            first = start
        last = end
        tokens.append(token)
    if tokens:
        missing = closers[-1] if closers else "command"
        raise ValueError(f"{_line(source, first)}: this lacks its closing `{missing}`; add it")


def _line(source: str, position: int) -> int:
    return source.count("\n", 0, position) + 1


def _tokens(source: str) -> Iterator[tuple[str, int, int]]:
    """Each with its start and end. A here-document counts as part of the line break before it."""
    end, previous, delimiter = 0, "", ""
    while (blank := _BLANK.match(source, end)) and blank.end() < len(source):
        start = end = blank.end()
        if operator := OPERATOR.match(source, start):
            end = operator.end()
        else:
            while end < len(source) and source[end] not in " \t\n;&|<>()":
                end = _after(source, end)
        token = source[start:end]
        if previous in ("<<", "<<-"):
            delimiter = re.sub(r"""['"\\]""", "", token)
        elif token == "\n" and delimiter:
            closing = re.compile(rf"(?m)^\t*{re.escape(delimiter)}$").search(source, end)
            end = closing.end() if closing else len(source)
            delimiter = ""
        yield token, start, end
        previous = token


def _after(source: str, start: int, inside: str = "") -> int:
    """The end of the character, quotation or expansion at `start`."""
    if source[start] == "\\":
        return start + 2
    is_quoted = inside == '"'
    if source[start] == "'" and not is_quoted and "'" in source[start + 1 :]:
        return source.index("'", start + 1) + 1
    if inside == "=(" and source[start] == "#" and source[start - 1].isspace():
        return source.index("\n", start)
    openers = ("`", "$(", "${") if is_quoted else ("'", *_NESTING)
    opener = next((opener for opener in openers if source.startswith(opener, start)), None)
    if opener is None:
        simple = _SIMPLE_EXPANSION.match(source, start)
        return simple.end() if simple else start + 1
    end = start + len(opener)
    while end < len(source) and source[end] != _NESTING.get(opener):
        end = _after(source, end, opener)
    if end >= len(source):
        raise ValueError(f"{_line(source, start)}: this {opener} is never closed; close it")
    return end + 1


def _pieces(word: str, inside: str = "") -> Iterator[tuple[str, bool]]:
    """A word's characters and expansions, each with whether it is in double quotes."""
    start = 0
    while start < len(word):
        end = _after(word, start, inside)
        if word[start] == '"':
            yield "''", False  # so that "" is a word
            yield from _pieces(word[start + 1 : end - 1], '"')
        else:
            yield word[start:end], bool(inside)
        start = end


class Expander:
    """Expands words with the variables whose values can be known.

    Any other expansion becomes one private character, a mark. That passes through launchers'
    parsers as part of a word, and `source` turns it back into bash.
    """

    def __init__(self, known: dict[str, str]) -> None:
        self.values = {name: [value] for name, value in known.items()}  # arrays have more items
        self._marked: dict[str, str] = {}

    def follow(self, statement: Statement) -> None:
        """Take in what `statement` does to variables."""
        if not statement.assignments:
            self.values = {k: v for k, v in self.values.items() if k not in statement.sets}
        for name, appends, typed in (match.groups() for match in statement.assignments):
            earlier = self.values.get(name) if appends else []
            if typed.startswith("("):
                items = [token for token, _, _ in _tokens(typed[1:-1]) if token != "\n"]
                value = [*(earlier or ()), *self.expand(items)]
            else:
                value = ["".join(earlier or ()) + " ".join(self._fields(typed, split=False))]
            whole = " ".join(value)
            # A path such as out/$(date) must be worked out once, so it stays a variable.
            is_usable = self.is_known(whole) or len(whole.split()) > 1
            is_circular = earlier is None or name in names_in(self.source(value))
            if is_usable and not is_circular and len(whole) < _MAX_VALUE:
                self.values[name] = value
            else:
                self.values.pop(name, None)

    def expand(self, words: Sequence[str]) -> list[str]:
        return [field for word in words for field in self._fields(word)]

    def is_known(self, text: str) -> bool:
        return self._marked.keys().isdisjoint(text)

    def restore(self, text: str) -> str:
        """`text` with its marks as they were typed."""
        return "".join(_unquoted(self._marked.get(character, character)) for character in text)

    def source(self, words: Sequence[str]) -> str:
        """The bash that gives these words."""

        def quote(word: str) -> str:
            parts = filter(None, re.split(f"([{chr(_FIRST_MARK)}-\U0010ffff])", word))
            return "".join(self._marked.get(part) or shlex.quote(part) for part in parts) or "''"

        return " ".join(map(quote, words))

    def _fields(self, word: str, *, split: bool = True) -> list[str]:
        """The words that the shell makes of this one."""
        text = ""
        for piece, is_quoted in _pieces(re.sub(r"^~(?=/|$)", "${HOME}", word)):
            stays_whole = is_quoted or not split
            if piece[0] == "\\":
                is_literal = is_quoted and piece[1:] not in '$`"\\\n'
                text += piece if is_literal else piece[1:].strip("\n")
            elif piece[0] == "'" and not is_quoted:
                text += self._requote(piece[1:-1], is_quoted=True) + _KEEP
            elif piece in "*?" and not stays_whole:
                text += self._mark(piece, is_quoted=False)
            elif piece[0] not in "$`" or piece == "$":
                text += self._requote(piece, stays_whole)
            elif (items := self._lookup(piece)) is None:
                text += self._mark(piece, stays_whole)
            elif not items:
                text = text.removesuffix(_KEEP)
            else:
                value = _BREAK.join(items)
                value = value if stays_whole else re.sub(r"[ \t\n]", _BREAK, value)
                text += self._requote(value, stays_whole)
        return [field.replace(_KEEP, "") for field in text.split(_BREAK) if field]

    def _lookup(self, expansion: str) -> list[str] | None:
        """The items of a variable, or a product such as $((A * B)). None if it is not known."""
        if product := re.fullmatch(r"\$\(\(([\w${} *]+)\)\)", expansion):
            names = [factor.strip(" ${}") for factor in product[1].split("*")]
            factors = ["".join(self.values.get(name, name)) for name in names]
            is_number = all(re.fullmatch("[0-9]{1,9}", factor) for factor in factors)
            return [str(math.prod(map(int, factors)))] if is_number else None
        parts = re.fullmatch(r"\$\{?(\w+|[@*])(\[[@*]\])?(?:(:?)[-=]([^$`]*))?\}?", expansion)
        if not parts:
            return None
        name, is_array, covers_empty, default = parts.groups()
        value = self.values.get(name)
        is_argument = name in "@*123456789"  # the script is taken to have none
        if is_argument or (covers_empty and value in ([], [""])):
            return [default.removesuffix("}").strip("\"'")] if default else []
        return value if is_array or value is None else value[:1]

    def _mark(self, expansion: str, is_quoted: bool) -> str:
        mark = chr(_FIRST_MARK + len(self._marked))
        braced = re.sub(r"^\$(\w+)$", r"${\1}", expansion)  # as letters may come to follow it
        typed = f'"{braced}"' if is_quoted else braced
        mark = next((known for known, text in self._marked.items() if text == typed), mark)
        self._marked[mark] = typed
        return mark

    def _requote(self, text: str, is_quoted: bool) -> str:
        """The place where a value is used decides whether the shell splits it."""
        return "".join(
            self._mark(_unquoted(self._marked[c]), is_quoted) if c in self._marked else c
            for c in text
        )


def _unquoted(expansion: str) -> str:
    return expansion[1:-1] if len(expansion) > 1 and expansion[0] == '"' else expansion
