"""The examples on a tiny model. Each exits with an error unless its result is exact."""

import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from scenarios.tp.families import save_tiny_model, tiny_config

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run_example(tmp_path):
    vocabulary = ["<end>", "?", "times", "is", "heads", *map(str, range(26))]
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path)
    save_tiny_model(tiny_config("llama", 9, 3, tie_word_embeddings=True), tmp_path)

    def run(name):
        done = subprocess.run([sys.executable, EXAMPLES / name, "--model", tmp_path], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_lora_job_is_killed_and_resumes_exactly(run_example):
    printed = run_example("lora_resume.py")
    assert "Resuming from checkpoint-6" in printed and "unbroken run's by 0\n" in printed


def test_the_attention_drop_in_from_load_to_save(run_example):
    assert "Loaded in one process" in run_example("attention_drop_in.py")
