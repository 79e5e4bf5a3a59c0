"""What the fixes for training under FSDP1 and FSDP2 do."""
