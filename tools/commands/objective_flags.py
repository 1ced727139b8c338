"""The flags of the objectives, read from their source, since importing them would make `--help` load torch.

A field's annotation gives its flag's type, and the first sentence of its entry under `Args:` gives the help.
"""

import ast
import re
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parents[2] / "stream" / "objectives"


def objective_flags(types: dict[str, dict[str, Any]]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """The names of the objectives, and the arguments of `add_argument` for each of their fields.

    `types` has those arguments for each annotation. A field of any other type takes text.
    """
    listed, flags = re.findall(r"from \.(\w+) import (\w+)", (_FOLDER / "__init__.py").read_text("utf-8")), {}
    for module, name in listed:
        source = ast.parse((_FOLDER / f"{module}.py").read_bytes())
        kind = next(node for node in source.body if isinstance(node, ast.ClassDef) and node.name == name)
        fields = {ast.unparse(node.target): node for node in kind.body if isinstance(node, ast.AnnAssign)}
        for field, text in re.findall(r"(?ms)^    (\w+): (.+?)\.(?:\s|\Z)", ast.get_docstring(kind) or ""):
            if field in fields:
                words = f"{name}: ".removeprefix("Objective: ") + text.replace("%", "%%")
                annotation = ast.unparse(fields[field].annotation).removesuffix(" | None")
                flags[field] = types.get(annotation, {}) | {"help": words}
    return [name for _, name in listed if name != "Objective"], flags
