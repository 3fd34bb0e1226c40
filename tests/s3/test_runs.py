import signal

import milepost as mp
from milepost.run.metrics_log import read_metrics
from milepost.run.scores import scored_steps
from milepost.storage import locate
from tests.ranks import run_ranks
from tests.s3.conftest import BUCKET, KEY, SECRET
from tests.support import command, differences, exit_code, fork, saved_steps, train
from tests.tasks import Regress

LINE = ["tests.tasks:regress", "--save.steps", 2]


def test_a_trainer_and_an_evaluator_that_share_only_a_bucket_get_through_a_kill(
    bucket_url, tmp_path
):
    timing = {"MILEPOST_HEARTBEAT_SECONDS": "0.5,5"}
    (tmp_path / "7.SIGKILL").touch()
    evaluator = fork(command, "eval", bucket_url, "--all", **timing)
    try:
        line = ["train", *LINE, bucket_url, "--keep.last", "none"]
        codes = [exit_code(fork(command, *line, FATE=tmp_path, **timing)) for _ in range(2)]
        assert [*codes, exit_code(evaluator)] == [-signal.SIGKILL, 0, 0]
    finally:
        evaluator.kill()
    steps = list(range(0, 13, 2))
    assert scored_steps(locate(bucket_url) / "eval_dev") == saved_steps(bucket_url) == steps
    assert [row["step"] for row in read_metrics(locate(bucket_url) / "train")][-3:] == [8, 10, 12]
    command("train", *LINE, tmp_path / "straight")
    assert command("diff", tmp_path / "straight", bucket_url) == 0


def test_commands_take_a_url_and_its_credentials_reach_no_file_or_log(bucket_url, s3_client, capfd):
    def with_login(name):
        return f"{bucket_url}/{name}".replace("://", f"://{KEY}:{SECRET}@")

    train(mp.Experiment(Regress(), 1), with_login("old"))
    run = with_login("new")
    assert command("run", *LINE, run, "--steps", 2, "--init_from", with_login("old")) == 0
    for name in ("verify", "status", "eval"):
        assert command(name, run) == 0
    assert scored_steps(locate(run) / "eval_dev") == [0, 2]
    prefix = bucket_url.rpartition("/")[2]
    keys = [
        item["Key"] for item in s3_client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]
    ]
    written = b"".join(s3_client.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys)
    assert b"init_from.path" in written and SECRET.encode() not in written
    assert SECRET not in "".join(capfd.readouterr())


def train_in_two_legs(experiment, run):
    train(experiment, run, 1)
    train(experiment, run)


def test_sharded_ranks_save_to_a_bucket_and_resume_from_it(bucket_url, tmp_path):
    experiment = mp.Experiment(Regress(), 3, parallel="fsdp")
    for run in (bucket_url, tmp_path):
        run_ranks(2, train_in_two_legs, experiment, run)
    assert differences(bucket_url, tmp_path) == []
