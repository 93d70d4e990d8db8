"""The ``usmm`` command. torch is not imported until a command runs, so that help is instant."""

import sys
from importlib import import_module

from usmm_lightning.cli.arguments import LIGHTNING_COMMANDS, build_parser

# The extra that installs each optional module.
_EXTRAS = {"skimage": "demo", "transformers": "hf"} | dict.fromkeys(
    ("captum", "charset_normalizer", "imagecodecs", "jinja2", "jsonargparse", "matplotlib", "tabulate"), "cli"
)


def _format_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return f'{error.name} is missing. Install it from the checkout: pip install ".[{_EXTRAS[error.name]}]"'
    text = " ".join(str(error).split())
    if isinstance(error, ValueError | OSError):
        return text
    return f"{type(error).__name__}: {text} (set PYTHONDEVMODE=1 for the traceback)"


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv[:1] and argv[0] in LIGHTNING_COMMANDS:
            import_module(f"{__name__}.lightning_cli").run(argv)
        else:
            arguments = build_parser().parse_args(argv)
            import_module(f"{__name__}.{arguments.command}").run(arguments)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        sys.exit(f"usmm: error: {_format_error(error)}")
