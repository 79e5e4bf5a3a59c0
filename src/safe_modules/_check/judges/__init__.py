"""One module for each check. A judge reads traces, needs no torch, and says "wrong" only with evidence."""
