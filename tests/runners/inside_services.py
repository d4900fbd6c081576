"""The loggers against the real W&B and MLflow. test_offline.py runs this file."""

import json
import math
import os
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from rlkit import MlflowLogger, UsageError, WandbLogger
from rlkit.cli.main import main
from rlkit.errors import RlkitWarning
from rlkit.runners.mlflow_logger import import_mlflow
from rlkit.runners.wandb_logger import import_wandb
from tests.offline import is_offline
from tests.runners.test_offline import ENVIRONMENT

assert is_offline()
assert ENVIRONMENT.items() <= os.environ.items()
mlflow, wandb = import_mlflow(), import_wandb()
pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")


def train(logger, rows, lr=0.1):
    Path("run").mkdir(exist_ok=True)
    logger.start({"env": "Toy-v0", "algo": {"lr": lr}}, Path("run").absolute())
    for row in rows:
        logger.log(row)
    logger.close()


def rows_at(*steps):
    return [{"steps": step, "loss": step / 10, "return_mean": math.nan} for step in steps]


def wandb_records(kind):
    """Reads W&B's offline logs: after the file's header, each short record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path().glob("**/offline-run-*/*.wandb"), key=os.path.getmtime):
        data = path.read_bytes()[7:]
        while data:
            _, size, _ = struct.unpack("<IHB", data[:7])
            record, data = Record.FromString(data[7 : 7 + size]), data[7 + size :]
            if record.HasField(kind):
                yield getattr(record, kind)


def as_dict(items):
    pairs = ((item.key or item.nested_key[0], json.loads(item.value_json)) for item in items)
    return {key: value for key, value in pairs if not key.startswith("_")}


def test_wandb_continues_its_run_when_steps_go_back_and_a_setting_changes():
    logger = WandbLogger("toys", tags=["mine"])
    train(logger, rows_at(10, 20))
    train(logger, rows_at(30))
    train(WandbLogger("toys"), [*rows_at(20), {"steps": 40, "a*b": 1.0}], lr=0.2)
    assert wandb.run is None
    runs = list(wandb_records("run"))
    assert {(run.project, run.run_id) for run in runs} == {
        ("toys", Path("run/wandb_id.txt").read_text()[:-1])
    }
    assert (runs[0].display_name, runs[0].tags) == ("run", ["mine"])
    assert [as_dict(history.item) for history in wandb_records("history")] == [
        *({"steps": steps, "loss": steps / 10} for steps in (10, 20, 30, 20)),
        {"steps": 40, "a*b": 1},
    ]
    assert ("loss", "steps") in {(metric.name, metric.step_metric) for metric in wandb_records("metric")}
    configs = [config for record in wandb_records("config") if (config := as_dict(record.update))]
    assert configs == [{"env": "Toy-v0", "algo": {"lr": lr}} for lr in (0.1, 0.1, 0.2)]
    assert len(list(wandb_records("exit"))) == 3


def test_wandb_leaves_the_users_run_open():
    with wandb.init(project="mine", dir=Path.cwd(), config={"env": "other"}) as run:
        train(WandbLogger("toys"), rows_at(10))
        assert wandb.run is run
        run.log({"after": 1})
    rows = [as_dict(history.item) for history in wandb_records("history")]
    assert rows == [{"steps": 10, "loss": 1}, {"after": 1}]


def test_a_failure_of_wandb_is_one_warning():
    with pytest.warns(RlkitWarning, match="Cannot log to Weights & Biases") as caught:
        train(WandbLogger("toys", mode="no such mode"), rows_at(10, 20))
    assert len(caught) == 1

    def rows():
        wandb.finish()
        yield from rows_at(10, 20)

    with pytest.warns(RlkitWarning, match="is finished") as caught:
        train(WandbLogger("toys"), rows())
    assert len(caught) == 1


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def mlflow_run(uri):
    return mlflow.MlflowClient(uri).get_run(Path("run/mlflow_id.txt").read_text().strip())


def history(uri, name):
    metrics = mlflow.MlflowClient(uri).get_metric_history(mlflow_run(uri).info.run_id, name)
    return sorted((metric.step, metric.value) for metric in metrics)


def test_mlflow_continues_its_run_when_steps_go_back_and_a_setting_changes(uri):
    logger = MlflowLogger("toys", uri, tags={"version": 2})
    train(logger, rows_at(10, 20))
    train(MlflowLogger("toys", uri), rows_at(20, 30), lr=0.2)
    run = mlflow_run(uri)
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert run.data.params == {"env": "Toy-v0", "algo.lr": "0.1"}
    assert (run.data.tags["latest.algo.lr"], run.data.tags["version"]) == ("0.2", "2")
    assert "return_mean" not in run.data.metrics
    train(logger, rows_at(40))
    assert mlflow_run(uri).data.tags["latest.algo.lr"] == "0.1"
    assert history(uri, "loss") == [(10, 1), (20, 2), (20, 2), (30, 3), (40, 4)]
    assert len(mlflow.MlflowClient(uri).search_runs([run.info.experiment_id])) == 1


def test_the_command_logs_a_run_and_its_resume_to_both(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    command = "train ppo --env CartPole-v1 --n-envs 1 --horizon 8 --steps 8 --run-dir run"
    assert main([*command.split(), "--wandb", "poles", "--mlflow", "poles"]) == 0
    assert main(["resume", "run", "--steps", "16"]) == 0
    assert history(uri, "iteration") == [(8, 1), (16, 2)]
    assert mlflow_run(uri).data.params["env"] == "CartPole-v1"
    assert [as_dict(each.item)["steps"] for each in wandb_records("history")] == [8, 16]
    assert len({(run.project, run.run_id) for run in wandb_records("run")}) == 1


def test_mlflow_gets_columns_of_any_name(uri):
    names = ["a/b c-d.e", "cost ($)", "cost (%)", "../up", "/root", "a//b", "a/./b", ".", "", "x" * 300]
    train(MlflowLogger("names", uri), [{"steps": 1} | {name: 2.0 + i for i, name in enumerate(names)}])
    metrics = mlflow_run(uri).data.metrics
    assert sorted(metrics.values()) == list(range(1, len(names) + 2))
    assert metrics["a/b c-d.e"] == 2


def test_a_flood_of_rows_is_thinned_unless_all_are_asked_for(uri):
    rows = rows_at(*range(1, 1201))
    rows[6]["eval_return_mean"] = 7.9
    train(MlflowLogger("flood", uri), rows)
    assert len(history(uri, "loss")) < 600
    assert (history(uri, "loss")[-1], history(uri, "eval_return_mean")) == ((1200, 120), [(7, 7.9)])
    Path("run/mlflow_id.txt").unlink()
    train(MlflowLogger("flood", uri, rows_per_second=math.inf), rows)
    assert len(history(uri, "loss")) == 1200


def test_mlflow_leaves_the_users_run_open(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with mlflow.start_run() as run:
        mlflow.log_param("env", "other")
        train(MlflowLogger("unused"), rows_at(10))
        assert (mlflow_run(uri).info.run_id, mlflow_run(uri).info.status) == (run.info.run_id, "RUNNING")
    assert history(uri, "loss") == [(10, 1)]


def test_a_run_that_mlflow_has_lost_is_replaced(uri):
    train(logger := MlflowLogger("lost", uri), rows_at(10))
    mlflow.MlflowClient(uri).delete_run(mlflow_run(uri).info.run_id)
    with pytest.warns(RlkitWarning, match="a new one begins"):
        train(logger, rows_at(20))
    Path("run/mlflow_id.txt").write_text("0" * 32)
    with pytest.warns(RlkitWarning, match="a new one begins"):
        train(logger, rows_at(30))
    assert history(uri, "loss") == [(30, 3)]


def test_rows_are_logged_even_if_the_id_cannot_be_saved(uri):
    logger = MlflowLogger("homeless", uri)

    def train_without_a_folder():
        logger.start({}, "deleted")
        logger.log(*rows_at(10))
        logger.close()

    with pytest.warns(RlkitWarning, match="a resume logs to a new run"):
        train_without_a_folder()
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("homeless").experiment_id])
    assert run.data.metrics["loss"] == 1


def test_a_server_that_hangs_and_then_fails_holds_nothing_up(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    has_trained = threading.Event()

    class Failing(BaseHTTPRequestHandler):
        def do_GET(self):
            has_trained.wait()
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        logger = MlflowLogger("toys", f"http://127.0.0.1:{server.server_port}")
        logger.start({}, ".")
        logger.log(*rows_at(10))
        has_trained.set()
        with pytest.warns(RlkitWarning, match="Cannot log to MLflow.*503") as caught:
            logger.close()
        server.shutdown()
    assert len(caught) == 1


@pytest.mark.parametrize("content", [b"", b"../other", b"\xff\xfe", b"two\nlines"])
def test_a_damaged_id_is_explained(uri, content):
    for name, logger in {"wandb": WandbLogger(), "mlflow": MlflowLogger("toys", uri)}.items():
        Path(f"{name}_id.txt").write_bytes(content)
        with pytest.raises(UsageError, match=f"{name}_id.txt holds no run id"):
            logger.start({}, ".")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: WandbLogger("a/b"), "Invalid project name"),
        (lambda: WandbLogger("toys", entiti="me"), "Did you mean 'entity'"),
        (lambda: WandbLogger("toys", rows_per_second=0), "above 0"),
        (lambda: MlflowLogger(""), "must be a name"),
        (lambda: MlflowLogger("toys", tracking_url=""), "Did you mean 'tracking_uri'"),
        (lambda: MlflowLogger("toys").log({"steps": 1}), "Call start"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


def test_the_packages_are_optional_and_their_telemetry_is_off_by_default():
    program = """
import sys, pytest, rlkit
assert not {"wandb", "mlflow", "matplotlib", "IPython"} & sys.modules.keys()
for name, logger in {"wandb": rlkit.WandbLogger, "mlflow": rlkit.MlflowLogger}.items():
    sys.modules[name] = None
    with pytest.raises(rlkit.UsageError, match=f"pip install {name}"):
        logger("toys")
    del sys.modules[name]
    logger("toys")
import mlflow.telemetry, wandb.env
assert mlflow.telemetry.get_telemetry_client() is None and not wandb.env.error_reporting_enabled()
"""
    switches = "MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"
    environment = {key: value for key, value in ENVIRONMENT.items() if key not in switches}
    environment["HOME"] = os.environ["HOME"]
    assert subprocess.run([sys.executable, "-c", program], env=environment, check=False).returncode == 0
