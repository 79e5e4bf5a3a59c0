import contextlib
import json

import deepspeed
import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from transformers import LlamaConfig

from safe_modules import cli
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes.zero.repro.towers import TowersJob, initialize
from safe_modules.testing import run_ranks
from scenarios import patched

AUTO = "auto"
BATCH = {"train_batch_size": 24}
# Every key of the examples in transformers' documentation, and a few sections beyond them.
VALID = {
    "fp16": {"enabled": AUTO, "loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": AUTO},
    "optimizer": {"type": "AdamW", "params": {"lr": AUTO, "betas": AUTO, "eps": AUTO, "weight_decay": AUTO}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": AUTO, "warmup_max_lr": AUTO}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True, "buffer_count": 4, "fast_init": False},
        "offload_param": {"device": "cpu", "pin_memory": True, "buffer_size": 1e8, "max_in_cpu": 1e9},
        "allgather_partitions": True,
        "allgather_bucket_size": 2e8,
        "round_robin_gradients": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": AUTO,
        "stage3_prefetch_bucket_size": AUTO,
        "stage3_max_reuse_distance": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "aio": {"block_size": 262144, "queue_depth": 32, "single_submit": False, "overlap_events": True},
    "activation_checkpointing": {"partition_activations": True, "number_checkpoints": None, "profile": False},
    "checkpoint": {
        "use_node_local_storage": True,
        "load_universal": False,
        "parallel_write": {"pipeline_stage": False},
    },
    "flops_profiler": {"enabled": False, "profile_step": 1, "output_file": None},
    "data_types": {"grad_accum_dtype": "fp32"},
    "torch_autocast": {"enabled": False, "dtype": "bfloat16", "lower_precision_safe_modules": []},
    "tensor_parallel": {"autotp_size": 1},
    "tensorboard": {"enabled": False, "output_path": "logs"},
    "timers": {"throughput": {"enabled": True}},
    "communication_data_type": "fp32",
    "gradient_accumulation_steps": AUTO,
    "gradient_clipping": AUTO,
    "steps_per_print": 2000,
    "train_batch_size": AUTO,
    "wall_clock_breakdown": False,
    "_comment": "free text",
}


@pytest.fixture
def check(tmp_path, capfd):
    def run(content, *options):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(BATCH | content).encode())
        code = run_ranks(cli.main, 1, ["check-config", str(path), "--json", *options], backend=None)[0]
        out, err = capfd.readouterr()
        return code, json.loads(out) if code < 2 else err

    return run


def nested(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def test_a_valid_config_gives_no_alarm(check):
    code, report = check(VALID)
    assert (code, report["problems"]) == (0, [])
    assert ("deepspeed.zero-stale-gradient" in report["known_faults"]) == deepspeed.__version__.startswith("0.17")


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("zero_optimization.stage3_param_persitence_threshold", "stage3_param_persistence_threshold"),
        ("gradient_cliping", "gradient_clipping"),
        ("zero_optimisation", "zero_optimization"),
        ("zero_optimization.offload_param.max_in_nvme", "max_in_cpu"),
        ("aio.thread_count", "intra_op_parallelism"),
        ("FP16", "fp16"),
        ("checkpoint.parallel_write.pipline_stage", "pipeline_stage"),
        ("optimizer.params.weight_decy", "weight_decay"),
        ("data_efficiency.data_sampling.num_worker", "num_workers"),
        ("zero_optimization.gradient_clipping", "gradient_clipping at the top level"),
    ],
)
def test_unknown_keys(check, key, nearest):
    code, report = check(nested(key, AUTO))
    assert (code, report["problems"]) == (1, [f"{key} is not a key of this DeepSpeed. Did you mean {nearest}?"])


@pytest.mark.parametrize(("encoding", "problems"), [("utf-8", 0), ("utf-8-sig", 0), ("utf-16", 1)])
def test_files_as_people_save_them(check, tmp_path, encoding, problems):
    text = '{train_batch_size: 8\r\n // why\r\n "zero_optimization": {"stage": 2,}, # é\r\n /* end */ }\r\n'
    code, report = check(text.encode(encoding))
    assert (code, len(report["problems"]), list(report["known_faults"])) == (
        problems,
        problems,
        ["deepspeed.zero-branches"],
    )
    with pytest.raises(UnicodeDecodeError) if problems else contextlib.nullcontext():
        DeepSpeedConfig(str(tmp_path / "config.json"))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"train_batch_size": "32"}, "train_batch_size must be a whole number"),
        ({"gradient_accumulation_steps": 0}, "above 0, not 0"),
        ({"train_micro_batch_size_per_gpu": 5}, "24, which is no multiple of 5"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "simultaneously"),
        ({"optimizer": "AdamW"}, "refuses it over optimizer"),
        ({"activation_checkpointing": True}, "refuses it over activation_checkpointing"),
        ({"communication_data_type": "bfloat"}, "refuses it over communication_data_type"),
    ],
    ids=range(7),
)
def test_what_deepspeeds_parser_refuses(check, config, words):
    with pytest.raises((AssertionError, AttributeError, TypeError, ValueError, ZeroDivisionError)):
        DeepSpeedConfig(BATCH | config)
    code, report = check(config)
    assert code == 1 and [words in problem for problem in report["problems"]] == [True]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"optimizer": {"type": "AdamWW"}}, "Did you mean AdamW?"),
        ({"scheduler": {"type": "WarmupLr"}}, "Did you mean WarmupLR?"),
        ({"optimizer": {"type": "Adam", "params": {"lr": "1e-4"}}}, "lr is the text '1e-4', not a number"),
        (b'{\n"train_batch_size": 8,\n"prescale_gradients": False,\n}', "'False,', which counts as true"),
        (b'{"train_batch_size": "auto",}', "only strict JSON"),
        ('{"train_batch_size": "auto"}'.encode("utf-8-sig"), "only strict JSON"),
        ({"optimizer": {"type": "DeepSpeedCPUAdam"}}, "Did you mean Adam?"),
        ({"gradient_clipping": "Auto"}, "only 'auto' in small letters"),
        ({"communication_data_type": AUTO}, "refuses it over communication_data_type"),
        ({"elasticity": {"enabled": True}}, "lasticity"),
    ],
    ids=range(10),
)
def test_what_the_parser_lets_through(check, config, words):
    code, report = check(config)
    assert code == 1 and [words in problem for problem in report["problems"]] == [True]


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": {"type": "ADAMW"}, "scheduler": {"type": "CosineAnnealingLR", "params": {"T_max": 9}}},
        {"optimizer": {"type": "SGD"}, "fp16": {"enabled": "false"}, "zero_optimization": {"stage": "2"}},
        {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3},
        {"autotuning": {"enabled": True, "arg_mappings": {"train_micro_batch_size_per_gpu": "--size"}}},
        b'{"train_batch_size": 1e3, "pipeline": {"stages": "auto"}} // DeepSpeed reads this one itself',
        {"zero_optimization": {"stage": AUTO, "offload_param": {"device": "nvme", "nvme_path": AUTO}}},
        {"zero_optimization": {"stage": AUTO}, "fp16": {"enabled": True, "fp16_master_weights_and_grads": True}},
        b'/* For:\ndistributed_type: DEEPSPEED */ {"train_batch_size": 4}',
    ],
    ids=range(8),
)
def test_unusual_configs_that_are_valid(check, config):
    code, report = check(config, "--world-size", "4")
    assert (code, report["problems"]) == (0, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n  "a": 1,\n  "b" 2\n}', "line 3, column"),
        (b'{\n  "a": "\xff"}', "byte 0xff in position 10"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        (b"[1]", "expected an object"),
        (b"", "expected an object"),
        (b"[" * 100_000, "cannot be parsed"),
        (b" " * (2 << 20), "over 1 MiB"),
        (b'{"a": ' + b"1" * 5000 + b"}", "cannot be parsed"),
        (b"deepspeed_config:\r\n  deepspeed_config_file: ds/z3.json\r\n", "deepspeed_config_file names: ds/z3.json"),
        (b"compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\n", "accelerate's launch config"),
    ],
    ids=range(10),
)
def test_malformed_files(check, content, message):
    code, error = check(content)
    assert code == 2 and message in error


def test_nvme_and_heads_against_a_model(check, tmp_path):
    LlamaConfig(vocab_size=128_000, num_key_value_heads=8).save_pretrained(tmp_path / "model")
    options = ["--model", str(tmp_path / "model"), "--world-size", "3"]
    parameters = {"device": "nvme", "nvme_path": str(tmp_path)}
    optimizer = {"device": "nvme", "nvme_path": str(tmp_path / "no" / "disk"), "buffer_count": 3}
    zero = {"stage": 3, "offload_param": parameters, "offload_optimizer": optimizer, "sub_group_size": "large"}
    config = {"zero_optimization": zero, "aio": {"block_size": 1000}, "tensor_parallel": {"autotp_size": 3}}
    code, report = check(config, *options)
    expected = ["sub_group_size", "does not exist", "Set it to 1024", "at least 4", "at least 174762667"]
    assert code == 1
    for words, problem in zip([*expected, "8 key/value heads"], report["problems"], strict=True):
        assert words in problem
    parameters |= {"buffer_size": 1.8e8, "buffer_count": 20}
    assert check({"zero_optimization": {"stage": 3, "offload_param": parameters}}, *options)[0] == 0
    assert check(config, "--model", str(tmp_path))[0] == check(config, "--world-size", "0")[0] == 2


def _warnings_of_two_engines(device, config):
    warnings = Warnings()
    for _ in range(2):
        initialize(Towers(), TowersJob({"stage": 2}, [], config=config))
    return warnings.text


@pytest.mark.parametrize(("key", "count"), [("steps_per_pint", 1), ("steps_per_print", 0)])
def test_initialize_warns_once(key, count):
    assert patched(_warnings_of_two_engines, 1, "cpu", {key: 5})[0].count("is not a key") == count


def test_a_missing_batch_size_is_only_noted(check):
    code, report = check({"train_batch_size": None})
    assert code == 0 and ["unless Lightning" in note for note in report["notes"]] == [True]


def test_a_deprecation_is_said_once(check):
    warnings = Warnings("DeepSpeed")
    _, report = check({"zero_optimization": {"stage": 3, "stage3_gather_fp16_weights_on_model_save": True}})
    assert ["deprecated" in note for note in report["notes"]] == [True] and "deprecated" not in warnings.text


def test_a_section_that_was_removed_gets_deepspeeds_reason(check):
    code, report = check({"amp": {"enabled": False}})
    is_removed = "amp" in getattr(deepspeed.runtime.config, "_REMOVED_TOP_LEVEL_CONFIG_KEYS", ())
    assert (
        code == is_removed
        and ["torch_autocast" in each and "msamp" not in each for each in report["problems"]] == [True] * code
    )
