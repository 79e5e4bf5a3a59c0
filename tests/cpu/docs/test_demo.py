import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[3] / "examples" / "fsdp_resume.py"


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("fsdp_resume", EXAMPLE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.slow
def test_runs_on_a_small_model(tmp_path):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", "the", "a", "of", "is"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    GPT2LMHeadModel(GPT2Config(vocab_size=5, n_embd=16, n_layer=2, n_head=2)).save_pretrained(tmp_path)
    command = [sys.executable, EXAMPLE, "--model", tmp_path, "--stop", "3", "--steps", "6", "--output", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stock, patched = map(float, re.findall(r"by up to (\S+)", done.stdout))
    assert stock > patched == 0
    assert (tmp_path / "fsdp_resume.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_reads_text_as_people_save_it(example, tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau lait".encode(encoding))
    assert example.read_text(tmp_path / "text") == "café\nau lait"


def test_names_a_file_that_it_cannot_read(example, tmp_path):
    with pytest.raises(SystemExit, match="No such file"):
        example.read_text(tmp_path / "text")
    (tmp_path / "text").write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(SystemExit, match="save it as UTF-8"):
        example.read_text(tmp_path / "text")
