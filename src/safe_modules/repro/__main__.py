"""`python -m safe_modules.repro ID [--patched]` runs one repro in this process."""

import argparse
import json
from pathlib import Path

import safe_modules
from safe_modules.repro._process import run_here


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m safe_modules.repro")
    parser.add_argument("id", choices=[entry.id for entry in safe_modules.status()])
    parser.add_argument("--patched", action="store_true", help="turn this fix on first")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--report", type=Path, help="also write the result here, clear of the libraries' output")
    arguments = parser.parse_args()
    verdict, figure = run_here(arguments.id, arguments.patched, arguments.device)
    print(f"{verdict}: {figure}")
    if arguments.report:
        arguments.report.write_text(json.dumps({"verdict": verdict, "figure": figure}))
    return int(verdict != "right")


if __name__ == "__main__":
    raise SystemExit(main())
