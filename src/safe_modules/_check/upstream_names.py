"""The private upstream names that the check reads. The contract tests look for each in every stack."""

from safe_modules.engine.fix import Names

_FSDP = "torch.distributed.fsdp"
_FSDP2 = f"{_FSDP}._fully_shard"
_ZERO = "deepspeed.runtime.zero"

RELIES_ON = (
    Names("torch", "_C", "_DisableAutocast _distributed_c10d _functorch _get_tracing_state"),
    Names("torch", "_C._functorch", "peek_interpreter_stack"),
    Names("torch", "_C._functions.AccumulateGrad", "_input_metadata _sequence_nr"),
    Names("torch", "autograd", "_get_sequence_nr"),
    Names("torch", "nn.Module", "_parameters _modules"),
    Names("torch.nn.parallel.distributed", "DistributedDataParallel", "_get_active_ddp_module"),
    Names("torch.nn.utils.parametrize", "", "_inject_new_class _inject_property"),
    Names("torch.nn.modules.rnn", "RNNBase", "_init_flat_weights"),
    Names("torch.optim.optimizer", "Optimizer", "_patch_step_function _optimizer_step_pre_hooks"),
    Names("torch.optim.optimizer", "Optimizer", "_optimizer_step_post_hooks"),
    Names("torch", "_C._functions.DivBackward0", "_saved_other"),
    Names("torch.distributed.pipelining.schedules", "_PipelineSchedule", "_has_backward"),
    Names("torch.utils.data.dataloader", "_BaseDataLoaderIter", "_num_yielded"),
    Names("torch.utils._python_dispatch", "", "_disable_current_modes"),
    Names("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    Names("torch.distributed.distributed_c10d", "", "_update_default_pg"),
    Names("torch.distributed.tensor", "DTensor", "_local_tensor"),
    Names("torch.distributed.tensor", "Shard", "_split_tensor"),
    Names(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"
    ),
    Names(f"{_FSDP}._common_utils", "_FSDPState", "_handle"),
    Names(f"{_FSDP}._init_utils", "_init_ignored_module_states", "_ignored_params"),
    Names(f"{_FSDP}._init_utils", "_init_process_group_state_for_hybrid_shard", "_inter_node_pg"),
    Names(f"{_FSDP}._flat_param", "FlatParamHandle", "flat_param uses_sharded_strategy needs_unshard"),
    Names(f"{_FSDP}._flat_param", "FlatParameter", "_full_param_padded?"),
    Names(
        f"{_FSDP}._flat_param",
        "FlatParameter",
        "_local_shard? _param_extensions? _param_infos? _params? _shapes? _shard_param_infos? _shared_param_infos?",
    ),
    Names(f"{_FSDP2}._fully_shard", "FSDPModule", "_get_fsdp_state"),
    Names(f"{_FSDP2}._fsdp_state", "FSDPState", "_fsdp_param_groups|_fsdp_param_group"),
    Names(f"{_FSDP2}._fsdp_param", "FSDPParam", "sharded_param sharded_state _module_info _unsharded_param?"),
    Names("deepspeed.runtime.engine", "DeepSpeedEngine", "_take_model_step seq_data_parallel_group"),
    Names(f"{_ZERO}.partition_parameters", "Init", "ds_tensor? ds_numel? ds_shape? ds_process_group"),
    Names(f"{_ZERO}.stage3", "DeepSpeedZeroOptimizer_Stage3", "fp16_groups fp32_partitioned_groups_flat"),
    Names(
        f"{_ZERO}.stage_1_and_2",
        "DeepSpeedZeroOptimizer",
        "bit16_groups real_dp_process_group single_partition_of_fp32_groups",
    ),
    Names("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer", "bf16_groups fp32_groups_flat_partition"),
    Names("deepspeed.utils.mixed_precision_linkage", "link_hp_params", "_hp_mapping"),
)
