"""Build Wordle's word lists from Debian's `scowl` package.

    apt-get download scowl && dpkg -x scowl_*.deb scowl
    python scripts/build_wordle_words.py scowl

Give `/` if the package is installed.
"""

import argparse
import re
from pathlib import Path

from drillyard.envs.wordle.words import BUILT_IN_LENGTHS

OUT = Path(__file__).parents[1] / "src/drillyard/envs/wordle/data"
NOT_SECRETS = Path(__file__).with_name("wordle_not_secrets.txt")

# SCOWL's sizes: 20 is the words that everyone knows, 50 a small dictionary, 70 a large one.
SECRET_SIZE, STEM_SIZE, ALLOWED_SIZE = 20, 50, 70

# Regular inflections, as (ending, what the stem has in its place).
INFLECTIONS = [
    (r"(?<!s)s$", ""),
    (r"(?<=[sxzho])es$", ""),
    (r"ie[sd]$", "y"),
    (r"(?<!e)ed$|(?<=.{3})ing$", ""),
    (r"(?<!e)ed$|(?<=.{2})ing$", "e"),
    (r"(.)\1(ed|ing)$", r"\1"),
]


def scowl(root: Path, spellings: tuple[str, ...], size: int) -> set[str]:
    """Lower-case words of plain letters: no names, abbreviations or possessives."""
    paths = [path for name in spellings for path in (root / "usr/share/dict/scowl").glob(f"{name}-words.*")]
    if not paths:
        raise SystemExit(f"No SCOWL lists under {root}/usr/share/dict/scowl.")
    lines = (line for path in paths if int(path.suffix[1:]) <= size for line in path.read_bytes().split())
    return {line.decode() for line in lines if line.isalpha() and line.islower()}


def inflected(word: str, stems: set[str]) -> bool:
    return any(re.sub(ending, stem, word) in stems for ending, stem in INFLECTIONS if re.search(ending, word))


def write(name: str, words: set[str]) -> None:
    kept = sorted(word for word in words if len(word) in BUILT_IN_LENGTHS)
    (OUT / name).write_text("\n".join(kept) + "\n", encoding="ascii")
    print(name, {length: sum(len(word) == length for word in kept) for length in BUILT_IN_LENGTHS})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="the folder that the package was unpacked into")
    root = parser.parse_args().root
    stems = scowl(root, ("english", "american"), STEM_SIZE)
    common = {word for word in scowl(root, ("english", "american"), SECRET_SIZE) if not inflected(word, stems)}
    write("secrets.txt", common - set(re.sub("#.*", "", NOT_SECRETS.read_text(encoding="ascii")).split()))
    write("allowed.txt", scowl(root, ("english", "american", "british", "variant_1"), ALLOWED_SIZE))
    preface = "allowed.txt and secrets.txt are selections from SCOWL. Its notice, from Debian's package, follows.\n\n"
    (OUT / "NOTICE").write_bytes(preface.encode() + (root / "usr/share/doc/scowl/copyright").read_bytes())


if __name__ == "__main__":
    main()
