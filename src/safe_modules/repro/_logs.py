"""Collects what is logged, for the faults whose remedy is a warning."""

from __future__ import annotations

import logging


class Warnings(logging.Handler):
    """Ours, and those of the libraries' loggers that are named."""

    def __init__(self, *loggers: str) -> None:
        super().__init__(logging.WARNING)
        self.text = ""
        for name in ("safe_modules", *loggers):
            logging.getLogger(name).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.text += record.getMessage() + "\n"
