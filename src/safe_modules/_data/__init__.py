"""Internal. What a loader yields: its order across ranks and across a resume."""
