TESTED_RELEASES = dict.fromkeys(["accelerate", "datasets", "deepspeed", "peft", "torch", "transformers"], ())
AFFECTED = {}
