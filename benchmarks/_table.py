"""`python benchmarks/_table.py [NAME...]` runs benchmarks, and writes their figures into docs/measurements.md."""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "measurements.md"


def report(what, figure, target=""):
    """Print one row of the table."""
    figure = f"{figure:.3f}" if isinstance(figure, float) else figure
    print(f"| `{Path(sys.argv[0]).stem}` | {what} | {figure} | {target} |", flush=True)


def main(names):
    for name in names or sorted(path.stem for path in HERE.glob("[a-z]*.py")):
        done = subprocess.run([sys.executable, HERE / f"{name}.py"], stdout=subprocess.PIPE, text=True, check=True)
        new = [line for line in done.stdout.splitlines(keepends=True) if line.startswith(f"| `{name}` |")]
        print("".join(new), end="", flush=True)
        before, table, after = re.split(
            r"(?m)(?<=^\|---\|---\|---\|---\|\n)((?:\|.*\n)*)", PAGE.read_text(), maxsplit=1
        )
        kept = [row for row in table.splitlines(keepends=True) if not row.startswith(f"| `{name}` |")]
        PAGE.write_text(before + "".join(sorted(kept + new, key=lambda row: row.split("|")[1])) + after)


if __name__ == "__main__":
    main(sys.argv[1:])
