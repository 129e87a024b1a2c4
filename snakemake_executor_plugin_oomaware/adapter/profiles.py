"""Ask the installed Snakemake whether it can read a profile."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from snakemake.cli import get_argument_parser
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry


def read_profile(text: str) -> tuple[Any, list[str]]:
    """Our settings in it, and the keys that Snakemake does not know. Or raise ValueError."""
    said = io.StringIO()
    try:
        with redirect_stderr(said), redirect_stdout(said):
            parser = get_argument_parser()
            args, unknown = parser.parse_known_args([], config_file_contents=text, env_vars={})
        settings = ExecutorPluginRegistry().get_plugin("oomaware").get_settings(args)
    except SystemExit:
        raise ValueError(said.getvalue().rpartition("error: ")[2].strip()) from None
    except Exception as error:  # its parsers of single options raise many kinds
        raise ValueError(str(error)) from error
    keys = (word.partition("=")[0] for word in unknown if word.startswith("--"))
    return settings, list(dict.fromkeys(key.removeprefix("--") for key in keys))
