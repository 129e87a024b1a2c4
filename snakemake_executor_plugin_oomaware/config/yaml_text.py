"""Reading YAML, with errors that name the place and the remedy."""

from pathlib import Path

import yaml

from ..errors import UsageError


def compose(source: str | bytes, path: Path) -> yaml.Node | None:
    """The file's tree, with each value as text and its position. None if the file is empty."""
    try:
        node: yaml.Node | None = yaml.compose(source, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise invalid(error, path) from None
    return node


def invalid(error: yaml.YAMLError | UnicodeError, path: Path) -> UsageError:
    if not isinstance(error, yaml.MarkedYAMLError):
        cause = str(error).splitlines()[0]
        return UsageError(f"{path}: not valid YAML: {cause}; save it as plain text in UTF-8")
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    problem = " ".join(filter(None, (error.context, error.problem)))
    if r"'\t'" in problem:
        problem += "; use spaces, not tabs"
    if error.problem_mark and "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or ""):
        problem += "; the file holds a no-break space, which YAML does not take for a space"
    return UsageError(f"{path}{line}: not valid YAML: {problem}")
