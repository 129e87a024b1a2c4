"""YAML files as people save them, read so that they can be written back byte for byte."""

import codecs
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..errors import UsageError

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True, slots=True)
class SavedText:
    text: str  # with its own line ends, without the byte order mark
    encoding: str = "utf-8"
    mark: bytes = b""

    def encode(self, text: str) -> bytes:
        """Other text, saved in the same way."""
        return self.mark + text.encode(self.encoding)


def read_text(path: Path) -> SavedText:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    for encoding in [_MARKS[mark]] if mark else ["utf-8", "cp1252"]:
        try:
            return SavedText(data.removeprefix(mark).decode(encoding), encoding, mark)
        except UnicodeDecodeError:
            continue
    raise UsageError(f"{path}: not a text file; save it as UTF-8")


def compose(text: str, path: Path) -> yaml.Node | None:
    """The file's tree, with each value as text and its position. None if the file is empty."""
    try:
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        advice = "; use spaces, not tabs" if r"'\t'" in problem else ""
        if "\N{NO-BREAK SPACE}" in text:
            advice += "; the file holds a no-break space, which YAML does not take for a space"
        raise UsageError(f"{path}{line}: not valid YAML: {problem}{advice}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    return node
