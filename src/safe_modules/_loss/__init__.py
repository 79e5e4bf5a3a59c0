"""Internal. Trainer's loss: its scale, its mean over an evaluation, and its history across a resume."""
