"""The commands' arguments and help."""

from __future__ import annotations

import argparse
import textwrap
from typing import Any

import safe_modules


class _Formatter(argparse.HelpFormatter):
    """Wraps a description, and keeps each example on its own line."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        options: dict[str, Any] = {"break_on_hyphens": False, "break_long_words": False}
        return "\n".join(
            textwrap.fill(line, width, subsequent_indent="    " * line.startswith(" "), **options)
            for line in text.splitlines()
        )


def _help(description: str, *examples: str) -> dict[str, Any]:
    epilog = "\n".join(["examples:", *(f"  {example}" for example in examples)])
    return {"description": description, "epilog": epilog, "formatter_class": _Formatter}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="safe-modules",
        **_help(
            "Fixes for known faults of distributed training in torch, DeepSpeed, accelerate and transformers.",
            "safe-modules run --report reports -- torchrun train.py",
            "safe-modules explain reports",
        ),
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {safe_modules.__version__}")
    commands = top.add_subparsers(dest="name", required=True, metavar="COMMAND")

    def add(name: str, summary: str, description: str, *examples: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, **_help(description, *examples))
        if name != "run":
            command.add_argument("--json", action="store_true", help="print JSON instead of text")
        return command

    several: dict[str, Any] = {"action": "append", "default": []}
    command = add(
        "list",
        "show each fix and its state here",
        "Import the libraries, and show each fix's state and symptom on one line. Exits with 1 if one that is shown is "
        "incompatible or displaced.",
        "safe-modules list --library deepspeed --state active",
    )
    command.add_argument("--library", **several, metavar="NAME", help="only this library's fixes; may be repeated")
    command.add_argument(
        "--state",
        **several,
        help="only this state: active, not-needed, pending, disabled, incompatible or displaced; may be repeated",
    )

    command = add(
        "doctor",
        "reproduce each fault, unpatched and then patched",
        "Reproduce each fault on CPU ranks, in two fresh processes: unpatched and patched. It takes a minute or two, "
        "without the NVMe faults. Exits with 1 if a fix fails.",
        "safe-modules doctor torch.ddp-unused-parameters",
    )
    command.add_argument("ids", nargs="*", metavar="ID", help="a fix id, a library or a release (default: all)")

    command = add(
        "run",
        "run a command with every Python process under it patched",
        "Run a command with every Python process under it patched. FIXES are ids, libraries or a release of "
        "safe_modules, split by commas. The script's patch_all() cannot turn on more. Exits as the command does.",
        "safe-modules run -- torchrun --nproc-per-node 8 train.py",
        "safe-modules run --only 0.1.0 --report reports -- python train.py",
    )
    command.add_argument("--only", **several, metavar="FIXES", help="turn on no others; 0.1.0 means those that it had")
    command.add_argument("--exclude", **several, metavar="FIXES", help="leave these off")
    command.add_argument("--strict", action="store_true", help="stop the job if a fix cannot apply to its libraries")
    command.add_argument("--report", metavar="DIR", help="keep a file there for each rank and attempt")
    command.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="with its arguments")

    command = add(
        "check",
        "test your own job against one process (experimental)",
        "Run your unedited command for a few steps, as it is and patched, and report on its replicas, data, optimizer, "
        "learning, gradients, updates, resume and hang. Exits with 1 if one of these CHECKS is wrong, or is required "
        "and not verified, and with 2 if the job crashes or cannot be observed.\n"
        "The command really runs, up to seven times. What it writes to this machine's files goes to a temporary folder "
        "instead, and the usual experiment trackers are off. What it sends over the network, such as a checkpoint to a "
        "bucket, is really sent. This is for Linux, and has not run on a GPU. On several nodes or tasks, use "
        "--record and then --judge.",
        "safe-modules check -- torchrun --nproc-per-node 2 train.py",
        "safe-modules check --resume-command 'torchrun train.py --resume {checkpoint}' -- torchrun train.py",
        "safe-modules check --require gradients,resume --ignore resume.random -- torchrun train.py",
        "srun safe-modules check --record trace -- python train.py",
        "safe-modules check --judge trace --replay",
    )
    command.add_argument(
        "--steps", type=int, metavar="N", help="optimizer steps to run (default: 6, or as many as take 8 seconds)"
    )
    command.add_argument(
        "--resume-command",
        metavar="COMMAND",
        help="what restarts the job, in quotes, with {checkpoint} for the save's path (default: the same command)",
    )
    command.add_argument("--only", **several, metavar="CHECKS", help="run only these; patching is one too")
    command.add_argument("--require", **several, metavar="CHECKS", help="exit with 1 unless these are verified")
    command.add_argument("--ignore", **several, metavar="CHECKS", help="accept these, or a kind such as resume.random")
    command.add_argument("--record", metavar="DIR", help="run this node's or task's command once, and keep its traces")
    command.add_argument("--judge", metavar="DIR", help="judge what all nodes or tasks have recorded")
    command.add_argument("--replay", action="store_true", help="with --judge: run the model's code from DIR")
    command.add_argument(
        "--in-place", action="store_true", help="let the command write to your files, where they cannot be isolated"
    )
    command.add_argument(
        "--memory",
        type=float,
        metavar="GB",
        help="the most that the replay in one process may need (default: what is free)",
    )
    command.add_argument(
        "--timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="give up after this long with no step (default: 900)",
    )
    command.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="with its arguments")

    command = add(
        "explain",
        "sum up a job's report or log, or describe one fix",
        "Given a folder from run --report, say what fired on which ranks, which results changed, and where the ranks "
        "differ. Given a log, find known faults and safe_modules' own lines. Given a fix id, describe it. Exits with 1 "
        "if the log shows a known fault, or the ranks differ.",
        "safe-modules explain reports",
        "safe-modules explain job.log.gz",
        "safe-modules explain transformers.loss-scale",
    )
    command.add_argument("log", nargs="?", default="-", metavar="DIR | LOG | ID", help="default: standard input")

    command = add(
        "verify",
        "check a checkpoint, or all those of a run",
        "Check checkpoints without loading them, and say which one a restart would pick. Exits with 1 if one is torn "
        "or damaged.",
        "safe-modules verify runs/my-job",
    )
    command.add_argument("path", metavar="PATH", help="a checkpoint, or the folder that holds a run's")

    command = add(
        "check-config",
        "check a DeepSpeed config before a job",
        "Find what the installed DeepSpeed, Trainer or accelerate would refuse, ignore or misread in a DeepSpeed "
        "config. Exits with 1 on a problem, and with 2 if the file is no such config.",
        "safe-modules check-config ds.json --model ./my-model --world-size 16",
    )
    command.add_argument("file", metavar="FILE", help="the DeepSpeed config, usually a .json file")
    command.add_argument("--model", metavar="NAME_OR_PATH", help="a transformers model; only its config is read")
    command.add_argument("--world-size", type=int, metavar="N", help="the number of ranks (default for partitions: 1)")
    return top
