"""Turns a fix's repro into one script that imports nothing of ours.

It takes the repro's function and, transitively, the top-level definitions that it names. Those that `standalone.py`
also defines come from there.
"""

import ast
import functools
import importlib.util
import subprocess
import symtable
import sys
from pathlib import Path

from staging.diff import Mistake

_STANDALONE = "staging.standalone"
_ENDING = """if __name__ == "__main__":
    right, figure = {}("cpu")
    print("right:" if right else "wrong:", figure)
"""


def _without_annotations(source):
    """They make a script longer, and bring in definitions that it does not run. A class's fields need theirs."""
    text, tree = source.encode(), ast.parse(source)
    starts = [0, 0]  # By line number.
    for line in text.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    fields = {node for owner in ast.walk(tree) if isinstance(owner, ast.ClassDef) for node in owner.body}
    cuts = []
    for node in ast.walk(tree):
        is_function = isinstance(node, ast.FunctionDef)
        annotation = node.returns if is_function else None if node in fields else getattr(node, "annotation", None)
        if annotation:
            mark = text.rindex(b"->" if is_function else b":", 0, starts[annotation.lineno] + annotation.col_offset)
            cuts.append((mark, starts[annotation.end_lineno] + annotation.end_col_offset))
    for start, end in sorted(cuts, reverse=True):
        text = text[:start] + text[end:]
    return text.decode()


class _Module:
    def __init__(self, name):
        source = _without_annotations(Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8"))
        self.lines, self.imports, self.definitions = source.splitlines(keepends=True), {}, {}
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.imports |= {alias.asname or alias.name: (node, alias) for alias in node.names}
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.definitions[node.name] = node
            elif isinstance(node, ast.Assign):
                targets = (each for each in ast.walk(node.targets[0]) if isinstance(each, ast.Name))
                self.definitions |= {target.id: node for target in targets}

    def text(self, node):
        """With its decorators, and the comments above it. The healthy job that `doctor` runs first is left out."""
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]) - 1
        while self.lines[first - 1].startswith("#"):
            first -= 1
        return "".join(line for line in self.lines[first : node.end_lineno] if not line.startswith("@stands_on("))


_module = functools.cache(_Module)


def _globals_of(text):
    """The names that this code looks up in its module. A dotted one may be an import, such as `os.path`."""
    tables, names = [symtable.symtable(text, "repro", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    dotted = {ast.unparse(node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
    return sorted(names | dotted)


class _Bundle:
    def __init__(self):
        self.imports, self.owners, self.parts = set(), {}, []

    def add(self, module, name):
        if name in module.imports:
            return self._add_import(*module.imports[name])
        if (node := module.definitions.get(name)) is None:
            return None
        is_new = node not in self.owners.values()
        if self.owners.setdefault(name, node) is not node:
            raise Mistake(f"Two of the repro's modules define {name}. Rename one.")
        if is_new:
            for used in _globals_of(text := module.text(node)):
                self.add(module, used)
            self.parts.append(text)
        return None

    def _add_import(self, node, alias):
        if isinstance(node, ast.Import):
            self.imports.add(ast.unparse(ast.Import([alias])))
        elif not node.module.startswith("safe_modules"):
            self.imports.add(ast.unparse(ast.ImportFrom(node.module, [alias], 0)))
        else:
            is_replaced = alias.name in _module(_STANDALONE).definitions
            self.add(_module(_STANDALONE if is_replaced else node.module), alias.name)


def _ruff(text, *arguments):
    settings = ["--isolated", "--no-cache", "--line-length=120", "--quiet"]
    command = [sys.executable, "-m", "ruff", *arguments, *settings, "-"]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise Mistake(f"The repro does not stand alone:\n{done.stderr}")
    return done.stdout


def standalone_script(repro):
    bundle = _Bundle()
    bundle.add(_module(repro.__module__), repro.__name__)
    text = "\n".join([*sorted(bundle.imports), *bundle.parts, _ENDING.format(repro.__name__)])
    return _ruff(_ruff(text, "check", "--select=I,F", "--fix"), "format")
