"""Splitting a user's sbatch options into words and expanding them, as `sh` would, without one."""

import os
import re
from collections.abc import Iterator, Mapping

COMMAND = re.compile(r"\$\([^()]*\)|`[^`]*`")  # stays as it is written, since nothing is run

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_EXPANSION = (
    rf"(?P<command>{COMMAND.pattern})|\$(?P<name>{_NAME})"
    rf"|\$\{{(?P<braced>{_NAME})(?:(?P<if_unset>:?-)(?P<default>[^{{}}'\"\\]*))?\}}"
    r"|(?P<unknown>\$\{[^}]*\}?)"
)
_IN_QUOTES = re.compile(rf'\\(?P<escaped>[$`"\\\n])|{_EXPANSION}')
_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|(?P<open>['"])"""
    rf"|\\(?P<escaped>.)|(?P<home>~[\w.-]*(?=[/ \t\n]|$))|{_EXPANSION}|.",
    re.DOTALL,
)
_BLANKS = " \t\r\n"


def split_words(text: str, environ: Mapping[str, str]) -> list[str]:
    """Knows quotes, `~`, `$NAME`, `${NAME}` and `${NAME:-default}`. Raises ValueError."""
    words: list[str] = []
    in_word = False
    for piece in _pieces(text, environ):
        if piece is not None:
            words.append(words.pop() + piece if in_word else piece)
        in_word = piece is not None
    return words


def _pieces(text: str, environ: Mapping[str, str]) -> Iterator[str | None]:
    """The parts of the words in turn, with None wherever a word ends."""
    for match in _PIECE.finditer(text):
        if match["open"]:
            example = "--nice=5 --comment='two words'"
            raise ValueError(f"no closing quotation; write for example {example}")
        if match["single"] is not None:
            yield match["single"]
        elif match["double"] is not None:
            yield _expanded(match["double"], environ)
        elif match["home"] and text[match.start() - 1 : match.start()] in _BLANKS:
            yield os.path.expanduser(match[0])
        elif match["command"] or match["escaped"] not in (None, "\n"):
            yield _value(match, environ)
        else:
            yield from (None if each in _BLANKS else each for each in _value(match, environ))


def _expanded(text: str, environ: Mapping[str, str]) -> str:
    return _IN_QUOTES.sub(lambda match: _value(match, environ), text)


def _value(match: re.Match[str], environ: Mapping[str, str]) -> str:
    if match["unknown"]:
        raise ValueError(f"{match[0]} needs a shell; write ${{NAME}} or ${{NAME:-default}}")
    if match["escaped"]:
        return match["escaped"].strip("\n")
    if not (name := match["name"] or match["braced"]):
        return match[0]
    is_set = bool(environ.get(name)) if match["if_unset"] == ":-" else name in environ
    return environ[name] if is_set else _expanded(match["default"] or "", environ)
