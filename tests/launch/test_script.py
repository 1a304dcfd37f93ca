"""A person's own program as a run, through the real launcher."""

import json
import os
import shutil
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from shardbench.analysis import privacy
from shardbench.records import parquet, staleness, traces, watched
from shardbench.system.errors import InputError
from support.experiments import ROOT, load, one_run, run_folder
from support.workflow import call

SCRIPTS = ROOT / "tests/support/scripts"
pytestmark = pytest.mark.usefixtures("here")


def measure(script, **settings):
    """Returns the row, and rank 0's steps."""
    folder = run_folder(one_run("script", script=str(script), device="cpu", **settings))
    launcher = 'exec "$0" -m shardbench.launch "$1" 2 >>"$2" 2>&1'
    call("sh", "-c", launcher, sys.executable, folder.settings, folder.log)
    (row,) = parquet.read(folder.record, "runs").to_pylist()
    steps = []
    if folder.table("steps").exists():
        steps = parquet.read(folder.table("steps"), "steps").to_pylist()
    print(folder.log.read_text())
    return row, [step for step in steps if step["rank"] == 0]


def program(text):
    Path("train.py").write_text(textwrap.dedent(text))
    return "train.py"


@pytest.mark.ranks
def test_each_habit_of_a_plain_loop_is_one_step_with_the_tokens_that_it_trained_on():
    row, steps = measure(SCRIPTS / "habits.py", steps=13)
    trained = json.loads(Path("trained.json").read_text())
    assert row["status"] == "ok"
    assert len(trained) == 13  # it was stopped, after all that follows its last step
    assert [step["tokens"] for step in steps] == [tokens for _, tokens in trained]
    assert [step["skipped"] for step in steps] == [name == "overflowing" for name, _ in trained]
    assert 0.3 < steps[-1]["seconds"] < 1
    assert (row["measured_steps"], row["skipped_steps"]) == (10, 1)
    assert row["peak_host_bytes"] > 1e8
    assert [row[name] for name in ("final_loss", "mfu", "flops_per_token", "engine")] == [None] * 4


@pytest.mark.ranks
@pytest.mark.parametrize(
    "name",
    [
        "trainer",
        "our_trainer_under_fsdp2",
        "trl_with_our_trainer",
        "tuned_on_an_untested_version",
        "lightning",
    ],
)
def test_a_frameworks_steps_have_its_tokens_without_padding(name):
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]).rstrip(":")
    variables = {"TORCH_COMPILE_DISABLE": "1", "PYTHONPATH": paths}
    settings = {"arguments": [name], "env": variables, "steps": 5}
    row, steps = measure(SCRIPTS / "frameworks.py", **settings)
    assert (row["status"], row["tokens_per_step"]) == ("ok", 28)
    assert [step["tokens"] for step in steps] == [28] * 5
    if name == "trl_with_our_trainer":  # whose decoder runs a flat row, watched or not
        assert Path("widths.txt").read_text().split()[-1] in ("14", "28")


@pytest.mark.ranks
def test_deepspeeds_sub_groups_are_one_step_and_so_is_an_overflow():
    _, steps = measure(SCRIPTS / "frameworks.py", arguments=["deepspeed"], steps=8)
    skipped = [step["skipped"] for step in steps]
    assert [step["tokens"] for step in steps] == [28] * 8
    assert 0 < sum(skipped) == int(Path("skipped.txt").read_text())
    assert skipped == sorted(skipped, reverse=True)


@pytest.mark.ranks
def test_ranks_that_share_samples_count_them_once_and_can_be_profiled():
    settings = {"arguments": ["tensor_parallel"], "ranks_per_node": 2, "profile_steps": 2}
    row, _ = measure(SCRIPTS / "frameworks.py", **settings)
    assert (row["status"], row["tokens_per_step"]) == ("ok", 28)
    assert "gloo" in row["backend"]
    assert sum(row[name] for name in traces.PARTS) == pytest.approx(row["step_seconds"])
    assert min(row["matmul_seconds"], row["data_wait_seconds"]) > 0
    assert len(list(Path().glob("results/runs/*/trace-rank*.json.gz"))) == 2


@pytest.mark.parametrize(
    ("ranks", "tokens"),
    [  # each rank's tokens, their checksum, and the ranks that its model says share a sample
        ([(10, 1, None), (7, 2, None)], 17),
        ([(10, 1, 1), (10, 1, 1)], 20),  # replicas with one seed
        ([(10, 1, 2), (10, 1, 2), (7, 2, 2), (7, 2, 2)], 17),
        ([(10, 1, None), (0, 0, None)], 10),  # a pipeline
        ([(10, 1, None), (10, 1, None)], None),
        ([(10, 1, 1), (None, 2, 1)], None),
        ([(0, 0, None)], None),
    ],
)
def test_the_tokens_of_several_ranks(ranks, tokens):
    settings = one_run("script", script=program(""), steps=3).settings
    seen = []
    for count, checksum, sharing in ranks:
        step = {"tokens": count, "checksum": checksum, "seconds": 2, "skipped": False, "stated": {}}
        seen.append({"steps": [step] * 3, "sharing": sharing, "setup_seconds": 1})
    columns = watched.speeds(seen, watched.steps_of(seen, settings), settings)
    assert columns.get("tokens_per_second") == (tokens and tokens / 2)
    assert columns.get("sustained_tokens_per_second") == (tokens and tokens / 2)
    assert columns["startup_seconds"] == 3
    assert bool(columns["why_no_tokens"]) == (tokens is None)


def test_another_environment_states_its_numbers_and_gets_its_arguments_as_text():
    venv.create("other", symlinks=True)
    Path("helper.py").write_text("FLOPS = 4e9")
    script = program("""
        import importlib.util, json, os, sys, time
        from shardbench_watch import state
        import helper
        assert not importlib.util.find_spec("shardbench") and not importlib.util.find_spec("torch")
        assert os.environ["TORCHELASTIC_RUN_ID"] and os.environ["GROUP_RANK"] == "0"
        json.dump(sys.argv[1:], open("arguments" + os.environ["RANK"], "w"))
        for step in range(1, 100):
            state(tokens=step)
            time.sleep(0.02)
            state(flops=helper.FLOPS * step, step=True)
            state(loss=step + int(os.environ["RANK"]))
    """)
    words = ["$HOME; touch x", "", "010", "*", "it's", "--a=1e-4"]
    settings = {"python": "other/bin/python", "env": {"PYTHONPATH": ""}, "ranks_per_node": 2}
    row, steps = measure(script, arguments=words, steps=5, device_peak_tflops=10, **settings)
    assert json.loads(Path("arguments1").read_text()) == words
    assert [(s["tokens"], s["loss"]) for s in steps] == [(2 * n, n + 0.5) for n in range(1, 6)]
    assert (row["final_loss"], row["flops_per_token"], row["torch_version"]) == (5.5, 4e9, None)
    assert row["mfu"] == pytest.approx(4e9 * row["tokens_per_second"] / 2 / 10e12)
    assert not staleness.reasons([row | {"torch_version": "1.0"}])


STEPS = "from shardbench_watch import state\nfor _ in range({}): state(step=True, loss={})\n"


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("import sys; assert 'torch' not in sys.modules", "failed", "ended without a step"),
        (STEPS.format(2, 1), "failed", "ended after 2 step(s)"),
        (STEPS.format(4, "float('nan')"), "diverged", "the loss is nan at step 1"),
        ("\nraise KeyError('my data')", "failed", "train.py, line 2: KeyError on rank 0"),
        ("import sys\nprint('my data')\nsys.exit(3)", "failed", "code 3. Its last lines: my data"),
        ("raise RuntimeError('CUDA out of memory: my data')", "out_of_memory", "CUDA out of"),
        ("import os\nos._exit(0)", "failed", "os._exit"),
        ("import time\ntime.sleep(60)", "hang", "no rank made progress"),
    ],
)
def test_a_script_that_goes_wrong_says_how(text, status, words):
    row, _ = measure(program(text), hang_seconds=1 if status == "hang" else 60)
    assert (row["status"], row["step_seconds"]) == (status, None)
    assert words in row["reason"]
    assert ("my data" in row["reason"]) == ("my data" in text)
    assert "my data" not in str(privacy.public(parquet.from_rows("runs", [row])).to_pylist())


@pytest.mark.ranks
def test_what_a_script_writes_is_whole_and_its_tokens_survive_writes_and_a_new_optimizer():
    script = program("""
        import concurrent.futures, time, torch
        from pathlib import Path
        net = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        log, pool = open("log.txt", "w"), concurrent.futures.ThreadPoolExecutor()
        for step in range(1, 99):
            optimizer = optimizer if step not in (1, 4) else torch.optim.SGD(net.parameters())
            logits = net(torch.ones(2, 5, dtype=torch.long))
            logits /= 2
            logits.sum().backward()
            optimizer.step()
            print(step, file=log)
            if step == 5:
                pool.submit(lambda: time.sleep(0.5) or Path("saved").touch())
    """)
    row, steps = measure(script, steps=5)
    assert (row["status"], [step["tokens"] for step in steps]) == ("ok", [10] * 5)
    assert Path("log.txt").read_text().split() == list("12345")
    assert Path("saved").exists()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("output", "tokens"),
    [
        ("net.forward(ids, attention_mask=mask)", None),
        ("teacher(ids) + net(ids, attention_mask=mask)", 3),
        ("net(ids.T, [1, 2])", None),
    ],
)
def test_tokens_are_null_where_padding_is_hidden_and_a_teacher_has_none(output, tokens):
    script = program(f"""
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.table = torch.nn.Embedding(9, 4)
            def forward(self, ids, lengths=None, attention_mask=None):
                return self.table(ids)
        class Teacher(Net):
            forward = torch.no_grad()(Net.forward)
        net, teacher, ids = Net(), Teacher(), torch.ones(2, 5, dtype=torch.long)
        optimizer, mask = torch.optim.SGD(net.parameters()), ids.tril()
        for _ in range(5):
            ({output}).sum().backward()
            optimizer.step()
    """)
    row, _ = measure(script, steps=5)
    assert (row["status"], row["tokens_per_step"]) == ("ok", tokens)


def test_a_script_stays_the_main_module_after_its_last_line():
    script = program("""
        import atexit, pickle
        from shardbench_watch import state
        class Model: ...
        atexit.register(lambda: open("model", "wb", 0).write(pickle.dumps(Model())))
        for _ in range(5):
            state(step=True)
    """)
    assert measure(script, steps=5)[0]["status"] == "ok"
    assert b"Model" in Path("model").read_bytes()


def test_a_missing_interpreter_and_a_secret_argument():
    arguments = ["--api-key", "open sesame", "--max-tokens", "4096", "--hub_token=abcdefgh"]
    arguments += ["--opts", '{"api_key": "sesame"}', "{'token': 'sesame'}", "WANDB.KEY", "sesame"]
    row, _ = measure(program(""), python="nowhere/python", arguments=arguments)
    assert "nowhere/python is no program" in row["reason"]
    shown = privacy.public(parquet.from_rows("runs", [row]))
    (text,) = shown["arguments"].to_pylist()
    assert "4096" in text
    assert "sesame" not in text
    assert "abcdefgh" not in text
    assert privacy.public(shown) == shown


def test_the_id_follows_the_content_of_the_script_its_modules_and_its_configuration():
    def run_id(script="train.py"):
        arguments = ["--config=a.yaml", "--output", "b.json"]
        return one_run("script", script=script, arguments=arguments).id

    program("import helper")
    ids = [run_id()]
    for name in ("helper.py", "a.yaml", "train.py"):
        Path(name).write_text("import helper  # changed")
        ids.append(run_id())
    assert len(set(ids)) == 4
    Path("b.json").write_text("{}")
    assert run_id(shutil.copy("train.py", "moved.py")) == ids[-1]


def test_arguments_are_axes():
    program("")
    grid = "{arguments: [[], [--a, b c]], arguments.--lr: [1e-4, null]}"
    planned = load(f"studies: {{s: {{job: script, set: {{script: train.py}}, grid: {grid}}}}}")
    found = [run.settings.arguments for run in planned.runs.values()]
    assert found == ["--lr 1e-4", "", "--a 'b c' --lr 1e-4", "--a 'b c'"]


@pytest.mark.parametrize(
    ("study", "words"),
    [
        ("{job: script}", "needs `script`"),
        ("{set: {script: train.py}}", "needs `job: script`"),
        ("{job: script, set: {script: other.py}}", "there is no file other.py"),
        ("{job: script, set: {script: train.py, arguments: --a 1}}", "expected a list"),
        ("{job: script, set: {script: train.py}, grid: {arguments: [--a, 1]}}", "such lists"),
        ("{job: script, set: {script: train.py}, grid: {lr: [1, 2]}}", "no effect on a script"),
        ("{job: script, set: {script: train.py, steps: 1}}", "warmup_steps of 1"),
    ],
)
def test_bad_studies_are_refused(study, words):
    program("")
    with pytest.raises(InputError, match=words):
        load(f"studies: {{s: {study}}}")
