"""The commands behind `make patch-checkout`, `patch-save`, `patch-status` and `docs`."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from safe_modules.fixes import CATALOGUE
from staging import pages, round_trip
from staging.diff import Diff, Mistake, all_diffs
from staging.release import installed_release
from staging.status import verdict


def _fix_id(text):
    """Also as a path, which a shell completes."""
    name = text.lower().removeprefix("patches/").removesuffix(".patch").replace("/", ".")
    if name not in {fix.id for fix in CATALOGUE}:
        raise argparse.ArgumentTypeError(f"no fix is called {text!r}. patches/README.md lists them")
    return name


def _status(fix_ids):
    diffs = [Diff(fix_id) for fix_id in fix_ids] or all_diffs()
    if missing := [diff.id for diff in diffs if not diff.path.exists()]:
        raise Mistake(f"There is no diff for {', '.join(missing)}.")
    with ThreadPoolExecutor(2) as pool:
        for diff, found in zip(diffs, pool.map(verdict, diffs), strict=True):
            print(f"{diff.id:36} {installed_release(diff.library):8} {found}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m staging", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("checkout", help="make a working copy with a diff").add_argument("ID", type=_fix_id)
    commands.add_parser("save", help="write its commits back, and check them").add_argument("ID", type=_fix_id)
    commands.add_parser("status", help="try diffs on what is installed").add_argument("ID", type=_fix_id, nargs="*")
    commands.add_parser("pages", help="write the bug reports and the README's tables")
    arguments = parser.parse_args()
    try:
        if arguments.command == "checkout":
            print(round_trip.checkout(arguments.ID))
        elif arguments.command == "save":
            print(round_trip.save(arguments.ID))
            pages.README.write_text(pages.readme(), encoding="utf-8")
        elif arguments.command == "status":
            _status(arguments.ID)
        else:
            pages.write()
    except Mistake as mistake:
        sys.exit(str(mistake))


main()
