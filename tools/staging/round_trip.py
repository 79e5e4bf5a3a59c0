"""From a diff to a git working copy of its release, and back."""

import os
import re

from staging import checks
from staging.diff import ROOT, Diff, Message, Mistake
from staging.release import Copy, installed_release

WORKING_COPIES = ROOT / "build" / "upstream"
# For the commits that nobody sends, so that no git identity is needed before the first edit.
_NOBODY = {f"GIT_{role}_{part}": "release" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}


def _working_copy(fix_id):
    diff = Diff(fix_id)
    return diff, Copy(diff.library, WORKING_COPIES / fix_id)


def checkout(fix_id):
    diff, copy = _working_copy(fix_id)
    if copy.folder.exists():
        raise Mistake(f"{copy.folder} exists, and may hold your edits. Remove it to start again.")
    Copy.make(diff.library, copy.folder, editable=True)
    built = ["__pycache__/", "*.so", "*.so.*", "/torch/bin/", "/torch/include/", "/torch/lib/", "/torch/test/"]
    (copy.folder / ".git" / "info").mkdir(exist_ok=True)
    (copy.folder / ".git" / "info" / "exclude").write_text("\n".join(built))
    release, as_nobody = f"{diff.library} {installed_release(diff.library)}", {**os.environ, **_NOBODY}
    copy.git("add", "--all")
    copy.git("commit", "--quiet", "--no-gpg-sign", "--no-verify", f"--message={release}", env=as_nobody)
    copy.git("tag", "--no-sign", "release")
    if not diff.path.exists():
        return f"{copy.folder} holds {release}. There is no diff yet: commit one there."
    try:
        copy.git("am", "--no-gpg-sign", "--keep-non-patch", "--reject", diff.path, env=as_nobody)
    except Mistake as conflict:
        raise Mistake(
            f"{conflict}\nThe diff conflicts with {release}. Work the .rej files in by hand and delete them, "
            "then run `git add --all` and `git am --continue`."
        ) from None
    return f"{copy.folder} holds {release}, with the diff as its last commit."


def save(fix_id):
    """All commits since the release become one, with the first one's message and author."""
    diff, copy = _working_copy(fix_id)
    if not (copy.folder / ".git").exists():
        raise Mistake(f"There is no working copy in {copy.folder}. `make patch-checkout ID={fix_id}` makes one.")
    base, release = copy.git("log", "--format=%s", "release").strip(), installed_release(diff.library)
    if base != f"{diff.library} {release}":
        raise Mistake(f"The working copy is of {base}, and {release} is installed. Give the STACK that made it.")
    if changes := copy.git("status", "--short"):
        raise Mistake(f"{changes}Commit or drop these changes in {copy.folder} first.")
    if not (commits := copy.git("rev-list", "--reverse", "release..HEAD").split()):
        raise Mistake(f"{copy.folder} has no commit after the release.")

    text = re.sub(r"(?m)^Applies-To: .*\n", "", copy.git("log", "-1", "--format=%B", commits[0]))
    _write(copy, diff, commits[0], Message(f"{text.rstrip()}\nApplies-To: {base}\n"))
    try:
        _write(copy, diff, commits[0], checks.with_measured_output(diff))
        checks.check_text(diff)
        checks.check_code(diff)
    except Mistake as fault:
        raise Mistake(f"{fault}\nWrote {diff.path}, but it is not ready.") from None
    joined = f" Its {len(commits)} commits are now one, with the first one's message." * (len(commits) > 1)
    return f"Wrote {diff.path}, which passes its checks.{joined}"


def _write(copy, diff, first_commit, message):
    author = copy.git("log", "-1", "--format=%an%n%ae%n%aI", first_commit).splitlines()
    variables = dict(zip(("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE"), author, strict=True))
    # The contributor's settings, such as diff.noprefix, must not change the file's form.
    plain = {**os.environ, **_NOBODY, **variables, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    commit = copy.git("commit-tree", "-p", "release", "HEAD^{tree}", input=message, env=plain).strip()
    form = ["--unified=3", "--zero-commit", "--no-signature", "--abbrev=12"]
    diff.path.write_text(copy.git("format-patch", "-1", "--stdout", *form, commit, env=plain), encoding="utf-8")
