"""`python -m safe_modules.repro ID [--patched]` runs one repro in this process."""

import argparse
import importlib
import json
import traceback
from pathlib import Path

import safe_modules


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m safe_modules.repro")
    parser.add_argument("id", choices=[entry.id for entry in safe_modules.status()])
    parser.add_argument("--patched", action="store_true", help="turn this fix on first")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--report", type=Path, help="also write the result here, clear of the libraries' output")
    arguments = parser.parse_args()
    try:
        safe_modules.patch_all(only=arguments.id if arguments.patched else ())
        name = arguments.id.partition(".")[2].replace("-", "_")
        right, figure = importlib.import_module(f"safe_modules.repro.{name}").check(arguments.device)
        verdict = "right" if right else "fault"
    except Exception as error:
        traceback.print_exc()
        verdict, figure = "error", f"{type(error).__name__}: {error}".splitlines()[0]
    print(f"{verdict}: {figure}")
    if arguments.report:
        arguments.report.write_text(json.dumps({"verdict": verdict, "figure": figure}))
    return int(verdict != "right")


if __name__ == "__main__":
    raise SystemExit(main())
