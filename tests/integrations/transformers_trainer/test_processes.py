import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest
import transformers

from tests.integrations.transformers_trainer import jobs
from tests.integrations.transformers_trainer.scripts import Stock, finish, same_weights, steps_in
from tests.support import ROOT


def exit_code_of(*arguments, launcher=()):
    line = [sys.executable, *launcher, "-m", jobs.__name__, *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, check=False).returncode


def test_after_a_sigkill_it_ends_bit_for_bit_and_the_stock_trainer_does_not(tmp_path):
    for kind in ("ours", "stock"):
        assert exit_code_of("struck", tmp_path / kind, kind, 9, 1) == -signal.SIGKILL
    assert steps_in(tmp_path / "ours")[-1] in (7, 8)
    straight = finish(jobs.augmenting(tmp_path / "straight"))
    assert same_weights(finish(jobs.augmenting(tmp_path / "ours")), straight)
    straight = finish(jobs.augmenting(tmp_path / "stock-straight", Stock))
    assert not same_weights(finish(jobs.augmenting(tmp_path / "stock", Stock), True), straight)


def test_ddp_a_stream_and_fsdp2_resume_exactly_on_two_ranks(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    torchrun = ["-m", "tests.torchrun", "--nproc-per-node=2"]
    assert exit_code_of("on_two_ranks", tmp_path, launcher=torchrun) == 0


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="`make test-versions` has DeepSpeed.")
def test_deepspeeds_three_stages_resume_exactly_past_a_damaged_shard(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    line = ["-m", "tests.torchrun", "--nproc-per-node=2", "-m", f"{__package__}.deepspeed_job"]
    subprocess.run([sys.executable, *line, tmp_path], cwd=ROOT, check=True)
