import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("imports", ["safe_modules.patch_all, torch._dynamo", "torch._dynamo, safe_modules.patch_all"])
def test_fullgraph_still_captures_all_reduce(python, imports):
    python(f"""
        import {imports}
        import torch, torch.distributed as dist
        from safe_modules.testing import run_ranks

        def total(x):
            dist.all_reduce(x)
            return x + 1

        def on_rank():
            return torch.compile(total, backend="aot_eager", fullgraph=True)(torch.ones(1)).item()

        assert run_ranks(on_rank, 2) == [3, 3]
        assert [entry.state for entry in safe_modules.status() if entry.id == "torch.gloo-strided"] == ["active"]
    """)


def test_a_first_backward_in_compiled_code_does_not_make_dynamo_warn(python):
    done = python("""
        import safe_modules.patch_all, torch

        torch.compile(lambda x: x.sum().backward(), backend="eager")(torch.ones(1, requires_grad=True))
    """)
    assert "does not know how to trace" not in done.stderr
