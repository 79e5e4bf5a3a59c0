"""Internal. The logic behind the fixes of peft's adapters."""
