import os
import signal

import psutil
import pytest
import torch
import transformers
from peft import PeftModel
from tokenizers import pre_tokenizers

from milepost.experiment.config import provenance
from tests.support import ROOT, command, differences, saved, spawn
from tests.waiting import PATIENCE, wait_until

EXAMPLE = ROOT / "examples/finetune_lora.py"
TEXT = "To be, or not to be, that is the question. " * 20


@pytest.fixture
def tiny(tmp_path):
    """A Llama that needs no hub, and the overrides for it."""
    symbols = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(symbols), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text").write_text(TEXT)
    return {"task.model": f"{tmp_path}/tiny", "task.text": f"{tmp_path}/text", "task.context": 8}


def test_it_survives_a_kill_and_its_sidecar_scores_as_plain_transformers_does(tiny, tmp_path):
    flags = [f"--{key}={value}" for key, value in tiny.items()] + ["--steps=300", "--threads=1"]
    killed, straight = tmp_path / "killed", tmp_path / "straight"
    process = spawn("run", EXAMPLE, killed, *flags, "--jobs=trainer")
    wait_until(lambda: any(checkpoint.step for checkpoint in saved(killed)))
    jobs = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    psutil.wait_procs(jobs, PATIENCE)  # The trainer has the lock until it has died too.
    assert saved(killed)[-1].step < 300
    assert command("run", EXAMPLE, killed, "--jobs=trainer,eval_dev") == 0
    assert command("train", EXAMPLE, straight, *flags) == 0
    assert differences(killed, straight) == []

    task = provenance.load(provenance.parse_name(str(EXAMPLE)), tiny).task
    model = task.build_model()
    saved(killed)[-1].restore({"model": model})
    model.save_pretrained(tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tiny")
    tokens = (
        tokenizer(TEXT[len(TEXT) * 9 // 10 :], return_tensors="pt").input_ids[0].unfold(0, 8, 8)
    )
    with torch.no_grad():
        before = base(tokens, labels=tokens).loss.item()
        after = PeftModel.from_pretrained(base, tmp_path / "adapter")(tokens, labels=tokens).loss
    assert after.item() < before
    assert saved(killed)[-1].scores["eval_dev/loss"] == pytest.approx(after.item())
