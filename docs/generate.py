"""Writes api.md and commands.md from the docstrings: ``python docs/generate.py``."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import orthokit as ok
from orthokit.cli._commands import app

NOTICE = "Generated from the source by `python docs/generate.py`."
SUBPACKAGES = ("analysis", "codes", "init", "nn", "report")
COMMANDS = ("train", "predict", "evaluate", "update", "export", "compare", "inspect", "reproduce", "codes")


def prose(thing):
    """Return a docstring as Markdown."""
    text = inspect.cleandoc(thing.__doc__)
    text = re.sub(r":(?:func|class|meth):`(.*?)`", r"`\1`", text).replace("``", "`")
    paragraphs = []
    for paragraph in text.split("\n\n"):
        if paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith(("Args:", "Attributes:")):
            paragraph = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", paragraph.partition("\n")[2], flags=re.M)
            paragraph = paragraph.replace("\n        ", " ")
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def call(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"`{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}`"


def entry(name, thing):
    if not inspect.isclass(thing):
        return f"### {call(name, thing)}\n\n{prose(thing)}"
    record = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
    parts = [
        f"### `{name}`" if record or issubclass(thing, Exception) else f"### {call(name, thing)}",
        prose(thing),
    ]
    if thing is ok.Options:
        parts.append("Its fields are the [options of `train`](commands.md#orthokit-train), with `_` for `-`.")
    elif record:
        parts.append(
            "Fields: " + ", ".join(f"`{field}`" for field in inspect.signature(thing).parameters) + "."
        )
    methods = [
        (key, value) for key, value in vars(thing).items() if inspect.isfunction(value) and value.__doc__
    ]
    parts += [f"#### {call('.' + key, value)}\n\n{prose(value)}" for key, value in methods if key[0] != "_"]
    return "\n\n".join(parts)


def api():
    parts = ["# API reference", NOTICE + " With `import orthokit as ok`:"]
    for prefix, module in {"ok": ok, **{f"ok.{name}": getattr(ok, name) for name in SUBPACKAGES}}.items():
        parts.append(f"## `{prefix}`")
        for name in sorted(module.__all__, key=str.lower):
            thing = getattr(module, name)
            own = inspect.isfunction(thing) or inspect.isclass(thing)
            if own and (module is ok or name not in ok.__all__):
                parts.append(entry(name, thing))
    return "\n\n".join(parts) + "\n"


def commands():
    parts = [
        "# The command line",
        NOTICE + " `python -m orthokit` is the same command.",
        "Results go to standard output, as UTF-8, and progress to standard error. "
        "A mistake gives one message and exit status 2; in Python it raises `ok.InputError`, a "
        "`ValueError`. A switch that is on by default has a `--no-` form.",
    ]
    for name in COMMANDS:
        rows = ["| Argument | Default | Meaning |", "|---|---|---|"]
        for argument in app[name].assemble_argument_collection(parse_docstring=True):
            shared = name == "compare" and argument.keys
            if argument.show and argument.parameter.help and not shared:
                default = (
                    getattr(ok.Options, argument.keys[0]) if argument.keys else argument.field_info.default
                )
                shown = (
                    ""
                    if any(default is blank for blank in (None, False, inspect.Parameter.empty))
                    else f"`{default}`"
                )
                choices = get_args(argument.hint) if get_origin(argument.hint) is Literal else ()
                meaning = " ".join(argument.parameter.help.split()) + f" One of {', '.join(choices)}." * bool(
                    choices
                )
                rows.append(f"| `{argument.name}` | {shown} | {meaning} |")
        summary = app[name].default_command.__doc__.partition("Args:")[0]
        parts += [f"## orthokit {name}", " ".join(summary.split()), "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api, "commands.md": commands}

if __name__ == "__main__":
    for page, write in PAGES.items():
        Path(__file__).with_name(page).write_text(write(), "utf-8")
