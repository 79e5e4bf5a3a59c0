"""What the releases have offered. Programs written against them keep working, so this file is only ever added to."""

import inspect
import pkgutil
from pathlib import Path

import pytest

import safe_modules
from safe_modules import cli
from safe_modules.fixes import CATALOGUE

FIXTURES = Path(__file__).parents[2] / "fixtures"
SIGNATURES = {
    ":patch_all": "(only=None, exclude=None, strict=False)",
    ":status": "()",
    ":unpatch_all": "()",
    ".nn:KVCache": "()",
    ".nn:KVCache.get_seq_length": "(self, layer_idx=0)",
    ".nn:KVCache.update": "(self, keys, values, layer_idx, *_)",
    ".nn:RankHeads": "(query_heads, kv_heads, queries_per_kv_head)",
    ".nn:TensorParallelAttention": (
        "(hidden_size, num_heads, num_kv_heads=None, head_dim=None, *, group=None, uneven='pad', bias=False, "
        "output_bias=False, dropout=0.0, scale=None, is_causal=True, rope_theta=None, layer_idx=None, device=None, "
        "dtype=None)"
    ),
    ".nn:TensorParallelAttention.from_attention": "(attention, group=None, uneven='pad')",
    ".nn:TensorParallelAttention.full_state_dict": "(self)",
    ".nn:TensorParallelAttention.forward": (
        "(self, hidden_states, position_embeddings=None, attention_mask=None, cache=None, **kwargs)"
    ),
    ".nn:ZeroLinear": "(in_features, out_features, bias=True, device=None, dtype=None)",
    ".nn:align_heads": "(model, group=None, uneven='pad')",
    ".nn:follow_caller_autocast": "(model, accelerator)",
    ".nn:plan_heads": "(num_heads, num_kv_heads, world_size, uneven='pad')",
    ".ddp:allow_unused_parameters": "(model)",
    ".checkpoint:load_optimizer": "(model, optimizer, path, *, index=0, process_group=None)",
    ".testing:RankFailure": "(errors, first_traceback='')",
    ".testing:enable_cpu_fsdp": "()",
    ".testing:run_ranks": "(function, world_size, *args, backend='gloo', timeout=120.0, start_method=None)",
}
# What a pickle of a model names, beyond those in the fixture.
PICKLED = """
    ddp._drop_in:_Tolerant nn._tp.attention:KVCache nn._tp.attention:TensorParallelAttention nn._tp.plan:HeadSplitError
    nn._tp.attention:_shard_plain_weights nn._tp.alignment:Alignment nn._tp.adapters:_Adapter nn._tp.exchange:Team
    nn._tp.exchange:Route nn._tp.exchange:Piece nn._tp.decoding:ReplicatedWeights nn._tp.llama_style:apply_rotary
    nn._tp.rowwise:_DeclareWidth nn._tp.rowwise:_hide_bias nn._tp.rowwise:_restore_and_add_bias
    nn._tp.shared_gradients:_Summer nn._output_cast:_accelerator_autocast testing._ranks:RankFailure
"""
COMMANDS = [
    "list --json",
    "doctor torch deepspeed --json",
    "run -- python train.py",
    "explain job.log --json",
    "verify runs --json",
    "check-config ds.json --model name --world-size 2 --json",
    "list --library torch --state active",
    "run --only 0.1.0 --exclude peft --strict --report out -- python train.py",
    "check --steps 3 --json --resume-command again --in-place --memory 8 --timeout 60 -- python train.py",
    "check --only data --require data --ignore hang --record out --replay -- python train.py",
    "check --judge out",
]
VARIABLES = ["AGREEMENT_TIMEOUT", "DISABLE", "FSYNC", "LOAD_DAMAGED", "ONLY", "REPORT", "STRICT", "UNEVEN_HEADS"]
VARIABLES += ["STOP_ON_FAULT"]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_has_at_most_gained_optional_parameters(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"safe_modules{name}")).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    while str(inspect.Signature(plain)) != SIGNATURES[name]:
        assert plain and plain.pop().default is not inspect.Parameter.empty


def test_the_status_and_the_errors():
    assert next(iter(safe_modules.status()))._fields[:4] == ("id", "state", "fired", "detail")
    assert issubclass(pkgutil.resolve_name("safe_modules.nn:HeadSplitError"), ValueError)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_the_fix_ids(release):
    released = (FIXTURES / f"fixes-{release}.txt").read_text().split()
    assert sorted(fix.id for fix in CATALOGUE if fix.added_in == release) == sorted(released)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_commands_and_their_flags(command):
    assert cli.parser().parse_args(command.split()).name == command.split()[0]


def test_the_variables_are_still_read():
    source = "".join(path.read_text() for path in Path(safe_modules.__file__).parent.rglob("*.py"))
    assert [name for name in VARIABLES if f'"SAFE_MODULES_{name}"' not in source] == []


@pytest.mark.parametrize("name", PICKLED.split())
def test_pickled_classes_keep_their_paths(name):
    assert callable(pkgutil.resolve_name(f"safe_modules.{name}"))


def test_objects_that_it_pickled_load_in_a_fresh_process(python):
    python(f"""
        import pickle, torch
        from accelerate import Accelerator

        Accelerator(cpu=True)
        with open({str(FIXTURES / "objects-0.1.0.pkl")!r}, "rb") as file:
            objects = pickle.load(file)
        import safe_modules.patch_all

        assert torch.cat(list(objects["loader"])).tolist() == list(range(8))
        assert torch.cat(list(objects["skipping"])).tolist() == [6, 7]
        assert objects["layer"](torch.ones(2)).item() == 2 and objects["plan"][1].kv_heads == (1,)
        assert isinstance(objects["error"], RuntimeError) and not objects["shuffle"].is_drawn
    """)
