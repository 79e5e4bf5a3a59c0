"""`make sweep`."""

import argparse
import datetime

from safe_modules.cli import select
from sweep import runs, tables


def main():
    parser = argparse.ArgumentParser(prog="make sweep ARGS=...", description="With no arguments, repeats every run.")
    parser.add_argument("what", nargs="*", help="runs in support/ to repeat, or the pins of a new one: torch==2.17.0")
    parser.add_argument("--only", default="all", help="renew the outcomes of these fixes alone")
    parser.add_argument("--nvme", action="store_true", help="with the NVMe fixes, whose op takes minutes to build")
    new = parser.add_argument_group("for a new run, which is named after its first pin")
    new.add_argument("--python", default="3.13")
    new.add_argument("--day", type=datetime.date.fromisoformat, default=datetime.date.today())
    new.add_argument("--libraries", nargs="+", choices=runs.LIBRARIES, default=list(runs.LIBRARIES))
    arguments = parser.parse_args()

    known = {run.name: run for run in runs.recorded()}
    if arguments.what and all("==" in each for each in arguments.what):
        name = arguments.what[0].replace("==", "-")
        chosen = [runs.Run(name, arguments.python, arguments.what, str(arguments.day), arguments.libraries)]
    elif unknown := set(arguments.what) - set(known):
        parser.error(f"there is no run {min(unknown)!r} in support/; a new one takes only pins, such as torch==2.17.0")
    else:
        chosen = [known[name] for name in arguments.what or known]

    problems = 0
    for run in chosen:
        run.measure(sorted(select(arguments.only, "--only")), arguments.nvme)
        run.save()
        print(f"{run.name}: {', '.join(f'{name} {release}' for name, release in run.releases.items())}", flush=True)
        for fix_id, reason in run.reasons.items():
            print(f"  {fix_id}: {run.outcomes[fix_id]}: {reason}", flush=True)
        problems += sum(outcome in runs.PROBLEMS for outcome in run.outcomes.values())
    tables.write()
    return int(problems > 0)


raise SystemExit(main())
