"""The faults that each pinned stack lacks, by its transformers."""

NOT_AFFECTED = {
    "4.55.2": {
        "accelerate.fsdp-rank-files",
        "accelerate.pickled-autocast",
        "peft.fsdp-adapter-load",
        "transformers.sigterm-save",
        "transformers.tp-block-scales",
        "transformers.tp-torchao",
        "transformers.tp-unit-heads",
    },
    "5.27.1": {
        "accelerate.fsdp2-full-load",
        "deepspeed.zero-bucket-swap",
        "deepspeed.zero-frozen-recompute",
        "deepspeed.zero-gather-handles",
        "deepspeed.zero-linear-dim",
        "deepspeed.zero-module-only",
        "deepspeed.zero-offload-accumulation",
        "deepspeed.zero-stale-gradient",
        "peft.tp-lora",
        "transformers.tp-gather-gradients",
        "transformers.tp-lost-bias",
        "transformers.tp-tied-embeddings",
        "transformers.tp-trained-buffers",
        "transformers.tp-uneven-width",
    },
}
