"""Real text from Debian's packages: two manuals, the Linux kernel's C, and prose in many languages."""

import gzip
import html
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

_SAYINGS = "bg cs de es it pl ru zh"
_OFFICE = "cs de dz el es eu fi fr hi hu it ja km ko nl pl pt-br ru sl tr vi zh-cn"
_PARAGRAPH = re.compile(r'<p id="par_.*?</p>|<div class="para">.*?</div>', re.DOTALL)


def prose(debs: Path) -> Iterator[str]:
    for package in ("linux-doc-6.1", "python3.11-doc"):
        with tempfile.TemporaryDirectory(dir=debs.parent) as folder:
            _unpack(package, debs, folder)
            # Python's manual is there under two names, one of them a link.
            paths = {path.resolve() for path in Path(folder).glob("usr/share/doc/*/html/_sources/**/*.txt")}
            for path in sorted(paths):
                yield path.read_bytes().decode(errors="replace")


def code(debs: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=debs.parent) as folder:
        _unpack("linux-source-6.1", debs, folder)
        with tarfile.open(Path(folder, "usr/src/linux-source-6.1.tar.xz"), "r|xz", bufsize=1 << 16) as tar:
            for member in tar:
                if member.isfile() and member.name.endswith(".c"):
                    yield tar.extractfile(member).read().decode(errors="replace")


def languages(debs: Path) -> Iterator[str]:
    """A dictionary, sayings and two translated manuals. A paragraph that has come before is left out."""
    packages = ["dict-gcide", "debian-handbook", *(f"fortunes-{each}" for each in _SAYINGS.split())]
    seen: set[str] = set()
    for package in packages + [f"libreoffice-help-{each}" for each in _OFFICE.split()]:
        with tempfile.TemporaryDirectory(dir=debs.parent) as folder:
            _unpack(package, debs, folder)
            for path in sorted(path for path in Path(folder).rglob("*") if not path.is_symlink()):
                fresh = [each for each in dict.fromkeys(_paragraphs(path)) if each not in seen]
                seen.update(fresh)
                yield from ("\n\n".join(fresh[at : at + 32]) for at in range(0, len(fresh), 32))


def _paragraphs(path: Path) -> list[str]:
    if path.name.endswith(".dict.dz"):
        return gzip.decompress(path.read_bytes()).decode(errors="replace").split("\n\n")
    if path.suffix == ".html":
        found = _PARAGRAPH.findall(path.read_text(errors="replace"))
        return [html.unescape(re.sub("<[^>]*>", "", each)).strip() for each in found]
    if "games" in path.parts and path.is_file() and path.suffix != ".dat":
        return path.read_text(errors="replace").split("\n%\n")
    return []


def _unpack(package: str, debs: Path, target: str) -> None:
    debs.mkdir(exist_ok=True)
    by_hand = f"Put Debian 12's {package}_VERSION_all.deb in {debs}, and run this again."
    if not any(debs.glob(f"{package}_*.deb")):
        if not shutil.which("apt-get"):
            sys.exit(f"The benchmarks fetch their text with apt-get, which is not installed. {by_hand}")
        if subprocess.run(["apt-get", "download", package], cwd=debs, stdout=sys.stderr).returncode:
            sys.exit(f"apt-get could not download {package}, which may need `apt-get update`. {by_hand}")
    if not shutil.which("dpkg-deb"):
        sys.exit(f"The benchmarks unpack {package} with dpkg-deb, which is not installed. Install dpkg.")
    subprocess.run(["dpkg-deb", "-x", max(debs.glob(f"{package}_*.deb")), target], check=True)
