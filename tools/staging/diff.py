"""Reads a diff: its headers, the parts of its message, and the files and tests that it touches."""

import email
import email.policy
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATCHES = ROOT / "patches"
# Indented, since git drops the lines of a message that start with "#", as a comment in fenced code would.
_BLOCK = r"\n\n(?P<block>(?: {4}.*\n+)*? {4}.*\n)(?=\n\S)"
_REPRODUCTION = re.compile(r"^To reproduce, run `(?P<command>.+repro\.py)`:" + _BLOCK, re.MULTILINE)


class Mistake(Exception):
    """Something that the contributor has to put right. It is shown without a traceback."""


class Message(str):
    """A commit message, with its subject."""

    def header(self, name):
        found = re.search(rf"^{name}: (.+)$", self, re.MULTILINE)
        return found and found[1]

    @property
    def subject(self):
        return self.partition("\n")[0]

    @property
    def reproduction(self):
        """The command and the program."""
        found = self._part(_REPRODUCTION, "To reproduce, run `python repro.py`:")
        return found["command"], textwrap.dedent(found["block"])

    def output(self, when):
        """`when` is "Before" or "After"."""
        return textwrap.dedent(self._output(when)["block"])

    def with_output(self, when, text):
        start, end = self._output(when).span("block")
        return Message(self[:start] + textwrap.indent(text, "    ") + self[end:])

    def _output(self, when):
        return self._part(re.compile(rf"^{when}:{_BLOCK}", re.MULTILINE), f"{when}:")

    def _part(self, pattern, line):
        if not (found := pattern.search(self)):
            raise Mistake(f'The message needs the line "{line}", with an indented block below it.')
        return found


class Diff:
    def __init__(self, fix_id):
        self.id = fix_id
        self.library, _, fault = fix_id.partition(".")
        self.path = PATCHES / self.library / f"{fault}.patch"

    @property
    def message(self):
        head, _, body = self._text.partition("\n---\n")[0].partition("\n\n")
        subject = email.message_from_string(head, policy=email.policy.default)["Subject"]
        return Message(f"{subject.removeprefix('[PATCH] ')}\n\n{body}\n")

    @property
    def release(self):
        return self.message.header("Applies-To").split()[1]

    @property
    def files(self):
        return list(self._changes)

    @property
    def test_files(self):
        return [name for name in self.files if re.match(r"tests?/", name)]

    @property
    def tests(self):
        """The names of the tests that it adds."""
        return re.findall(r"^\+ *def (test_\w+)", "".join(map(self._changes.get, self.test_files)), re.MULTILINE)

    @property
    def added_text(self):
        return "".join(re.findall(r"^\+(.*\n)", "".join(self._changes.values()), re.MULTILINE))

    @property
    def _changes(self):
        parts = re.split(r"^diff --git a/\S+ b/(\S+)$", self._text, flags=re.MULTILINE)
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    @property
    def _text(self):
        return self.path.read_text(encoding="utf-8")


def all_diffs():
    return [Diff(f"{path.parent.name}.{path.stem}") for path in sorted(PATCHES.glob("*/*.patch"))]
