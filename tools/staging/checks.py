"""What a diff has to meet. The tests and `make patch-save` both ask here."""

import contextlib
import re
import tempfile
from pathlib import Path

from safe_modules.fixes import CATALOGUE
from staging import formatting
from staging.diff import Mistake
from staging.release import DOWNLOADS, Copy
from staging.running import reproduce, run_tests, shows_the_fault


@contextlib.contextmanager
def scratch_copy(library):
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DOWNLOADS) as folder:  # Where links to the environment can be made.
        yield Copy.make(library, Path(folder, library))


def check_text(diff):
    message, links = diff.message, next(fix.links for fix in CATALOGUE if fix.id == diff.id)
    faults = {
        "Its subject is longer than 72 characters.": len(message.subject) > 72,
        "Its message must begin with the symptom.": message.split("\n\n")[1].startswith("To reproduce"),
        'Its message needs a paragraph that starts with "Cause:".': not message.header("Cause"),
        'Its message needs a paragraph that starts with "Change:".': not message.header("Change"),
        'Its message needs a "Forwarded:" header.': not message.header("Forwarded"),
        'Its "Bug:" header must be a link from the record, or "none known".': (
            message.header("Bug") not in (*links, "none known")
        ),
        "It cites none of the record's links.": links and not any(link in message for link in links),
        "Its reproduction prints the same before and after.": message.output("Before") == message.output("After"),
        "Its code names safe_modules.": re.search("safe.modules", diff.added_text + message.reproduction[1]),
        "It adds no test.": not diff.tests,
    }
    if found := [fault for fault, is_present in faults.items() if is_present]:
        raise Mistake("\n".join(found))


def check_code(diff):
    with scratch_copy(diff.library) as copy:
        copy.apply_tests(diff)
        outcomes, log = run_tests(copy, diff)
        if not shows_the_fault(outcomes):
            raise Mistake(f"{log}\nWithout the change, a test must run and fail.")
        copy.apply_change(diff)
        outcomes, log = run_tests(copy, diff)
        if outcomes != {"passed"}:
            raise Mistake(f"{log}\nWith the change, its tests must pass.")
        if complaints := formatting.complaints(copy, diff):
            raise Mistake(f"{complaints}\nIt does not pass {diff.library}'s formatter.")


def with_measured_output(diff):
    """Its message, with what the reproduction prints here."""
    message = diff.message
    with scratch_copy(diff.library) as copy:
        message = message.with_output("Before", reproduce(*message.reproduction, copy))
        copy.apply_change(diff)
        return message.with_output("After", reproduce(*message.reproduction, copy))
