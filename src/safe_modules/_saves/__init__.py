"""Internal. Commits a checkpoint's files all or nothing, and checks them. docs/checkpoints.md has the protocol."""
