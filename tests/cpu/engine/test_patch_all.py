import shutil
from pathlib import Path

import pytest

import safe_modules
from safe_modules.fixes import CATALOGUE
from sweep import runs

ROOT = Path(__file__).parents[3]
IDS = {fix.id for fix in CATALOGUE}
DEEPSPEED = {fix_id for fix_id in IDS if fix_id.startswith("deepspeed.")}


@pytest.fixture(autouse=True)
def stock_afterwards():
    yield
    safe_modules.unpatch_all()


def turned_on(**selection):
    return {entry.id for entry in safe_modules.patch_all(**selection) if entry.state != "disabled"}


def test_selection(monkeypatch):
    assert turned_on() == turned_on(only="ALL") == IDS
    assert turned_on(only=[]) == turned_on(exclude="all") == set()
    assert turned_on(only="DeepSpeed,  Accelerate.Output-Cast") == DEEPSPEED | {"accelerate.output-cast"}
    assert turned_on(exclude=iter(["deepspeed"])) == IDS - DEEPSPEED
    monkeypatch.setenv("SAFE_MODULES_DISABLE", "deepspeed accelerate.output-cast,\r\n")
    assert turned_on() == IDS - DEEPSPEED - {"accelerate.output-cast"}
    assert turned_on(only="deepspeed") == set()


def test_a_release_stands_for_the_fixes_that_it_had():
    first = set((ROOT / "tests" / "fixtures" / "fixes-0.1.0.txt").read_text().split())
    assert turned_on(only="0.1.0") == first and len(first) == 53
    assert turned_on(only="0.1.0, torch.torn-file") == first | {"torch.torn-file"}
    assert turned_on(only="0.2.0") == {fix.id for fix in CATALOGUE if fix.added_in in ("0.1.0", "0.2.0")}
    with pytest.raises(ValueError, match=r"unknown release '9\.0\.0' in only; this safe_modules knows 0\.1\.0, "):
        safe_modules.patch_all(only="9.0.0")


def test_the_environment_caps_every_call(monkeypatch):
    monkeypatch.setenv("SAFE_MODULES_ONLY", " DeepSpeed\r\n")
    assert turned_on() == turned_on(only="all") == DEEPSPEED
    assert turned_on(only="torch deepspeed.torn-tag") == {"deepspeed.torn-tag"}
    monkeypatch.setenv("SAFE_MODULES_ONLY", "")
    assert turned_on() == IDS


def test_strictness_from_the_environment(python):
    python(
        """
        import os, pytest, safe_modules, torch
        del torch.optim.Optimizer._group_tensors_by_device_and_dtype
        with pytest.raises(RuntimeError, match=r"foreach-mixed-parameters. rank 0.*cannot apply"):
            safe_modules.patch_all()
        os.environ["SAFE_MODULES_STRICT"] = "perhaps"
        with pytest.raises(ValueError, match="SAFE_MODULES_STRICT must be 1 or 0"):
            safe_modules.patch_all()
        os.environ["SAFE_MODULES_STRICT"] = "0"
        safe_modules.patch_all()
        """,
        SAFE_MODULES_STRICT="True",
    )


def test_an_unknown_name_suggests_the_nearest_and_changes_nothing(monkeypatch):
    with pytest.raises(ValueError, match=r"in exclude; did you mean 'accelerate\.output-cast'"):
        safe_modules.patch_all(exclude="acelerate.output_cast")
    with pytest.raises(TypeError, match="only takes fix ids as strings, not True"):
        safe_modules.patch_all(True)
    monkeypatch.setenv("SAFE_MODULES_DISABLE", "deepsped")
    with pytest.raises(ValueError, match="in SAFE_MODULES_DISABLE; did you mean 'deepspeed'"):
        safe_modules.patch_all()
    assert {entry.state for entry in safe_modules.status()} == {"disabled"}


def test_importing_patch_all_patches_with_the_standard_library_alone(python):
    done = python("""
        import sys
        before = set(sys.modules)
        import safe_modules.patch_all
        assert {entry.state for entry in safe_modules.status()} == {"pending"}
        assert safe_modules.patch_all() == safe_modules.status()
        from safe_modules import patch_all
        assert callable(patch_all)
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        assert added - sys.stdlib_module_names == {"safe_modules"}, added
        assert "importlib.metadata" not in set(sys.modules) - before
    """)
    assert done.stdout + done.stderr == ""


def test_absent_libraries_stay_pending(python):
    python("""
        import sys
        sys.modules.update(deepspeed=None, accelerate=None, transformers=None, peft=None)
        import safe_modules.patch_all, safe_modules.checkpoint, safe_modules.testing, torch
        from safe_modules.nn import ZeroLinear
        ZeroLinear(2, 2)(torch.ones(2)).sum().backward()
        assert {e.state for e in safe_modules.patch_all(strict=True) if not e.id.startswith("torch.")} == {"pending"}
    """)


@pytest.mark.parametrize("patch_first", [True, False])
def test_real_libraries_in_either_order(python, patch_first):
    python(f"""
        import importlib, inspect, sys, safe_modules
        from safe_modules.fixes import CATALOGUE
        if {patch_first}:
            safe_modules.patch_all(strict=True)
        import accelerate, deepspeed, peft, transformers.trainer
        for hook in (hook for fix in CATALOGUE for hook in fix.hooks):
            try:
                importlib.import_module(hook.module)
            except ImportError:
                assert hook.new_in or hook.gone_in
        if not {patch_first}:
            safe_modules.patch_all(strict=True)
        assert {{entry.state for entry in safe_modules.status()}} <= {{"active", "not needed"}}, safe_modules.status()
        assert "untested" not in str(safe_modules.status()) or {runs.on_the_installed_releases() is None}

        def aliases():
            modules = accelerate.utils, accelerate.utils.fsdp_utils, accelerate.accelerator, transformers.trainer
            return {{module.load_fsdp_optimizer for module in modules}}

        originals = {{inspect.unwrap(wrapper) for wrapper in aliases()}}
        safe_modules.unpatch_all()
        assert aliases() == originals and len(originals) == 1
    """)


def test_the_package_works_from_a_zip(python, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "deps"), "zip", Path(safe_modules.__file__).parents[1], "safe_modules")
    done = python("import safe_modules as s; print('.zip' in s.__file__, len(s.patch_all()))", PYTHONPATH=archive)
    assert done.stdout == f"True {len(CATALOGUE)}\n"


def test_a_release_that_turns_off_a_fix_for_a_silent_fault_is_said_to_risk_wrong_results(python):
    done = python("""
        import safe_modules, torch.distributed.fsdp
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
        del FSDPParamGroup._reduce_scatter_process_group, torch.optim.Optimizer._group_tensors_by_device_and_dtype
        safe_modules.patch_all(only="torch.fsdp2-branches torch.foreach-mixed-parameters")
    """)
    loud, silent = (line for line in done.stderr.splitlines() if "cannot apply" in line)
    assert "may now be wrong with no error" in silent and "ranks that use different parameters of a unit" in silent
    assert "torch.foreach-mixed-parameters" in loud and "may now be wrong" not in loud
