"""Build and stream with a read-only install that has no extras. `check-install` runs this."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import tokenfeed.stream
from tokenfeed.shards import Corpus
from tokenfeed.stream import Pack, TokenStream

package = Path(tokenfeed.stream.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
assert (package / "py.typed").exists() and (package.parent / "py.typed").exists() and tokenfeed.__version__
try:
    (package / "probe").touch()
except PermissionError:
    pass
else:
    sys.exit("The install is not read-only.")


def run(*words):
    command = Path(sys.executable).with_name("tokenfeed")
    return subprocess.run([command, *words], check=True, stdout=subprocess.PIPE, text=True).stdout


Path("lines.txt").write_text("".join(f"Line {n} says {'hello ' * (n % 50)}\n" for n in range(2000)))
summary = run("build", "lines.txt", "--out", "corpus", "--tokenizer", "openai-community/gpt2")
assert "gigatoken" in summary and "slower" not in summary, f"The build used no fast engine:\n{summary}"
run("verify", "corpus")
run("info", "corpus")
run("show", "corpus", "--doc", "7")
for command in pkgutil.iter_modules(importlib.import_module("tokenfeed.tools.cli").__path__):
    importlib.import_module(f"tokenfeed.tools.cli.{command.name}")

stream = TokenStream("corpus", Pack(256, batch_size=4))
sizes = [batch.pieces.length.sum() for batch in stream.loader(num_workers=2)]
assert (len(sizes), sum(sizes)) == (len(stream), Corpus("corpus").num_tokens)
assert list(Path(os.environ["XDG_CACHE_HOME"], "numba").rglob("*.nbc")), "numba kept no compiled loops"

# A container can have no folder at all that numba may write to.
program = "from tokenfeed.stream import *; print(len(list(TokenStream('corpus', Pack(256, batch_size=4)))))"
nowhere = os.environ | {"XDG_CACHE_HOME": sys.prefix, "HOME": sys.prefix}
assert int(subprocess.check_output([sys.executable, "-c", program], env=nowhere)) == len(stream)
(example,) = re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text(), re.MULTILINE | re.DOTALL)
subprocess.run([sys.executable, "-c", example], check=True)
print("The install builds and streams.")
