"""The flags of layouts and objectives, read from their source: importing them would make `--help` load torch.

A field's annotation gives its flag's type, and the first sentence of its entry under `Args:` gives the help.
"""

import ast
import re
from pathlib import Path
from typing import Any

Flags = dict[str, dict[str, Any]]
_STREAM = Path(__file__).parents[2] / "stream"


def class_flags(folder: str, types: Flags) -> tuple[list[str], Flags]:
    """The classes that a folder of stream/ registers, and the arguments of `add_argument` for their fields.

    `types` has those arguments for each annotation. A field of any other type takes text. A field that
    several classes describe gets the help of the first.
    """
    listed = re.findall(r"from \.(\w+) import (\w+)", (_STREAM / folder / "__init__.py").read_text("utf-8"))
    files = (ast.parse((_STREAM / folder / f"{module}.py").read_bytes()) for module, _ in listed)
    classes = {node.name: node for file in files for node in file.body if isinstance(node, ast.ClassDef)}
    fields = [node for kind in classes.values() for node in kind.body if isinstance(node, ast.AnnAssign)]
    annotations = {ast.unparse(node.target): ast.unparse(node.annotation) for node in fields}
    described = {name: _arguments(classes[name]) for _, name in listed}
    names, flags = [name for module, name in listed if module != "base"], {}
    for field, text in (entry for own in described.values() for entry in own.items()):
        if field in annotations and field not in flags:
            owners = ", ".join(name for name in names if field in described[name])
            words = f"{owners}: {text}".removeprefix(": ").replace("%", "%%")
            flags[field] = types.get(annotations[field].removesuffix(" | None"), {}) | {"help": words}
    return names, flags


def _arguments(kind: ast.ClassDef) -> dict[str, str]:
    return dict(re.findall(r"(?ms)^    (\w+): (.+?)\.(?:\s|\Z)", ast.get_docstring(kind) or ""))
