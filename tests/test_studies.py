import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURE, REPOSITORY_ROOT, format_options, make_tiny_arrays, write_tiny

from snapens import SnapensError, notebook
from snapens.runs import Run
from snapens.settings import Settings
from snapens.studies import plan_jobs, read_manifest, read_study, update_manifest

CLEAN = "dataset: cifar10\narchitecture: [wrn-16-4, wrn-22-4]\nweight_decay: 0.0005\naugment: false\n"


def parse_study(text, *overrides):
    Path("study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_study(Path("study.yaml"), overrides)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.0005", "5e-4"),
        CLEAN.replace("cifar10", "CIFAR10"),
        CLEAN.replace("cifar10", "cifar-10"),
        CLEAN.replace("wrn", "WRN").replace("weight_decay", "Weight-Decay").replace("false", "No"),
        "---\n# notes\n\n" + CLEAN + "batch_size: null\n",
    ],
)
def test_read_study_accepts_file_variants(saved):
    assert parse_study(saved) == parse_study(CLEAN)


def test_read_study_parses_types():
    first = parse_study(CLEAN, ("label", "007"), ("mirror", "false"))[0]
    assert (first.weight_decay, first.augment, first.mirror, first.label) == (5e-4, False, False, "007")


def test_override_replaces_axis():
    runs = parse_study(CLEAN, ("architecture", "wrn-10-1"), ("seed", "[3, 4]"))
    assert [(run.architecture, run.seed) for run in runs] == [("wrn-10-1", 3), ("wrn-10-1", 4)]


def test_paper_study_starts_with_four_experiments():
    runs = read_study(REPOSITORY_ROOT / "params/paper.yaml")
    assert [(run.dataset, run.architecture, run.strategy) for run in runs[:4]] == [
        (dataset, network, "snapshot") for dataset in ("cifar10", "cifar100") for network in ("wrn-16-4", "wrn-22-4")
    ]
    assert {(run.epochs, run.cycles) for run in runs} == {(200, 2), (200, 5), (200, 10)}
    assert {run.recipe for run in runs[4:8]} == {"reference"}
    assert {(run.batch_size, run.weight_decay) for run in runs if "dense" in run.architecture} == {(64, 1e-4)}


@pytest.mark.parametrize(
    ("name", "count"),
    [("quick", 1), ("paper", 46), ("restarts", 4), ("cpu", 4), ("variations", 13), ("fast", 2), ("short-budget", 3)],
)
def test_committed_study_has_expected_run_count(name, count):
    assert len(read_study(REPOSITORY_ROOT / f"params/{name}.yaml")) == count


def test_mirror_defaults_to_cifar_only(tiny_dataset):
    assert [Settings.parse({"dataset": name}).mirror for name in ("digits", "cifar10", tiny_dataset)] == [
        False,
        True,
        False,
    ]


def test_run_with_old_mirror_default_raises(tiny_dataset, run_command):
    (job,) = plan_jobs([Settings.parse({"dataset": tiny_dataset, "mirror": True})], Path("runs"))
    shutil.copytree(FIXTURE, job.run.folder)
    arguments = ["run", "--dry-run", "--out", "runs", "-p", "dataset", tiny_dataset]
    assert "-p mirror true" in run_command(*arguments)[2]
    assert job.run.name in run_command(*arguments, "-p", "mirror", "true")[1]
    assert run_command(*arguments, "-p", "mirror", "false")[1].startswith("new")
    with pytest.raises(SnapensError, match="-p mirror true"):
        notebook.read_settings({"dataset": tiny_dataset, "out": "runs"}, "out")


def test_dry_run_names_committed_cifar_runs_without_download(run_command):
    status, output, _ = run_command(
        "run", REPOSITORY_ROOT / "params/cpu.yaml", "--dry-run", "--out", REPOSITORY_ROOT / "results/cpu"
    )
    assert (status, [line.split()[0] for line in output.splitlines()]) == (0, ["scored"] * 4)
    assert not Path("cache").exists()


def test_manifest_keeps_earlier_runs():
    update_manifest(Path("runs"), ["a", "b"], {"x.npz": ["1"], "y.npz": ["2"]})
    update_manifest(Path("runs"), ["c", "a"], {"x.npz": ["3"]})
    assert read_manifest(Path("runs")) == {"runs": ["a", "b", "c"], "fingerprints": {"x.npz": ["3"], "y.npz": ["2"]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epohcs: 2", "Did you mean 'epochs'"),
        ("epochs: 2\nepochs: 3", 'duplicate key "epochs"'),
        ("epochs: 2\nEpochs: 3", "epochs twice"),
        ("seed: []", "seed is an empty list"),
        ("seed: [[1]]", "flat list"),
        ("epochs: 0", "greater than or equal to 1"),
        ("epochs: 2.5", "epochs cannot be '2.5'"),
        ("epochs:", "epochs cannot be ''"),
        ("alpha0: nan", "finite"),
        ("alpha0: .inf", "alpha0 cannot be '.inf'"),
        ("alpha0: 0,1", "alpha0 cannot be '0,1'"),
        ("epochs: 1\ncycles: 11", "from 1 to 10"),
        ("holdout: 5000", "from 10 to 1295"),
        ("architecture: wrn-17-4", "nearest is wrn-16-4"),
        ("architecture: resnet-16-4", "Unknown network"),
        ("architecture: densenet-40-12\nrecipe: reference", "requires a wrn-D-K"),
        ("dataset: cifar1O", "Did you mean 'cifar10'"),
        ("dataset: gone.npz", "gone.npz does not exist"),
        ("strategy: snapshots", "Did you mean 'snapshot'"),
        (f"seed: {list(range(101))}\nepochs: {list(range(1, 101))}", "10,100 runs"),
        ("precision: [float32, bfloat16]", "differ only in precision"),
        ("epochs:2", "space after the colon"),
        ("", "setting: value"),
        ("epochs: [1", "line 1"),
    ],
    ids=lambda value: value[:25],
)
def test_run_rejects_invalid_study_before_writing(run_command, text, message):
    Path("study.yaml").write_text(text)
    status, output, errors = run_command("run", "study.yaml")
    assert (status, output) == (1, "")
    assert message in errors
    assert not Path("runs").exists()


def test_run_rejects_missing_study_and_repeated_override(run_command):
    assert "gone.yaml is missing" in run_command("run", "gone.yaml")[2]
    assert "seed twice" in run_command("run", *format_options(seed=1), *format_options(seed=2))[2]


def test_run_name_is_stable():
    run = Run.locate("runs", Settings.parse({"dataset": "cifar10", "architecture": "wrn-16-4"}), "0" * 64)
    assert run.name == "cifar10-wrn-16-4-snapshot-seed0-62c8945d5a"


def test_run_name_depends_on_training_settings_only(tiny_dataset):
    def get_hash(**arguments):
        return plan_jobs([Settings.parse({"dataset": tiny_dataset, **arguments})], Path("runs"))[0].run.name[-10:]

    arrays = make_tiny_arrays()
    reordered = write_tiny("other name.npz", **{name: array[::-1] for name, array in arrays.items()})
    assert get_hash() == get_hash(precision="bfloat16", splits=3, batch_size=128) == get_hash(dataset=reordered)
    arrays["x_train"][0, 0, 0, 0] ^= 1
    renamed = write_tiny("renamed.npz", class_names=np.array(["a", "b", "c"]))
    changes = [{}, {"seed": 1}, {"alpha0": 0.2}, {"holdout": 10}, {"label": "x"}, {"dataset": renamed}]
    changes.append({"dataset": write_tiny("changed.npz", **arrays)})
    assert len({get_hash(**change) for change in changes}) == len(changes)
