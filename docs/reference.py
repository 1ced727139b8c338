"""An MkDocs hook, which fills the reference page from the public names and the commands' flags."""

import contextlib
import io
import os

import tokenfeed
from tokenfeed.stream import adapters
from tokenfeed.stream.layouts import LAYOUTS
from tokenfeed.stream.objectives import OBJECTIVES
from tokenfeed.tools.cli import COMMANDS, main

#: These import their frameworks, so they are read from their source.
FRAMEWORKS = ["olmo.OLMoDataLoader", "torchtitan.TitanDataLoader", "megatron.MegatronLoader"]


def directive(value):
    # Of layouts and objectives, only the constructors are public.
    members = "\n    options: { members: false }" * (value.__name__ in LAYOUTS | OBJECTIVES)
    return f"::: {value.__module__}.{value.__name__}{members}"


def help_of(command):
    os.environ["COLUMNS"] = "100"
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return f"### tokenfeed {command}\n\n```text\n{text.getvalue()}```"


def on_page_markdown(markdown, **_):
    if "<!-- reference -->" not in markdown:
        return markdown
    parts = ["## Python", *(directive(getattr(tokenfeed, name)) for name in tokenfeed.__all__)]
    parts += [directive(tokenfeed.shards.decode_block), "## Adapters"]
    parts += [directive(getattr(adapters, name)) for name in adapters.__all__]
    parts += [f"::: tokenfeed.stream.adapters.{name}" for name in FRAMEWORKS]
    parts += ["## Commands", *map(help_of, COMMANDS)]
    return markdown.replace("<!-- reference -->", "\n\n".join(parts))
