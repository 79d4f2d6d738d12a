import dataclasses
import errno
import io
import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

import points_jax as pj
from points_jax import cli
from points_jax.cli import cache, commands, demo, options
from points_jax.errors import format_option

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


@pytest.fixture
def run_fuse(points, files):
    return lambda *flags, table=files / "users.csv": points("fuse", files / "users.emb", table, *flags)


@pytest.fixture
def stub_fit(monkeypatch, fitted):
    """Replaces the fit by a cached result, for tests of the outputs."""
    monkeypatch.setattr(commands, "fuse_tables", lambda *files, **settings: fitted)


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False, index_col=0)


@pytest.fixture(scope="module")
def fuse_run(files, tmp_path_factory):
    """The output directory, stdout and stderr of one `points fuse`."""
    directory, stdout, stderr = tmp_path_factory.mktemp("fuse"), io.StringIO(), io.StringIO()
    outputs = ["-o", "fused.parquet", "--completed", "all.csv", "--model", "m.npz", "--intervals"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(cache, "enable_compilation_cache", lambda: None)
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        assert cli.main(["fuse", str(files / "users.emb"), str(files / "users.csv"), *outputs]) == 0
    return directory, stdout.getvalue(), stderr.getvalue()


def test_fuse_prints_a_short_summary_to_stderr(fuse_run):
    _, stdout, stderr = fuse_run
    assert stdout == ""
    assert "heavy-tailed count  well predicted" in stderr
    assert len([line for line in stderr.splitlines() if "%|" not in line]) < 25  # without progress lines


def test_fuse_writes_the_same_embeddings_as_the_library(fuse_run, fitted):
    fused = pd.read_parquet(fuse_run[0] / "fused.parquet")
    np.testing.assert_allclose(fused.iloc[:, 1:], fitted.fused, atol=1e-5)


def test_completed_table_keeps_the_text_of_observed_values(fuse_run, files, fitted):
    observed, completed = read_text_table(files / "users.csv"), read_text_table(fuse_run[0] / "all.csv")
    assert list(completed) == list(fitted.completed)
    assert ((completed.loc[observed.index, observed.columns] == observed) | (observed == "")).all(axis=None)


def test_predict_writes_a_row_for_each_new_node(fuse_run, points, files, fitted, example):
    outputs = "-o", "new.npy", "--completed", "new.csv"
    assert points("predict", fuse_run[0] / "m.npz", files / "new_users.emb", *outputs)[0] == 0
    assert np.load("new.npy").shape == (len(example.new_embeddings), fitted.fused.shape[1])
    assert read_text_table("new.csv").index.tolist() == example.new_embeddings.index.tolist()


def test_german_spreadsheet_export_needs_encoding_and_gives_the_same_result(
    run_fuse, example, fitted, tmp_path
):
    table = example.table.assign(
        joined=pd.to_datetime(example.table["joined"]).dt.strftime("%d.%m.%Y"),
        subscriber=example.table["subscriber"].map({True: "WAHR", False: "FALSCH"}),
    )
    table = table.rename(columns={"age": "âge"}).reset_index().iloc[:, [1, 0, *range(2, 8)]]
    table.to_csv("export.csv", sep=";", index=False, encoding="cp1252", na_rep="#N/A", lineterminator="\r\n")
    flags = "-o", "fused.npy", "--id-column", "user", "--missing", "#N/A"
    status, _, stderr = run_fuse(*flags, table="export.csv")
    assert status == 2
    assert "--encoding" in stderr
    assert run_fuse(*flags, "--encoding=cp1252", table="export.csv")[0] == 0
    np.testing.assert_allclose(np.load("fused.npy"), fitted.fused, atol=1e-4)


def test_summary_names_ids_without_an_embedding(run_fuse, example):
    extra_row = example.table[:1].set_axis(pd.Index(["unmatched_user"], name="user"))
    pd.concat([example.table, extra_row]).to_csv("users.csv")
    status, _, stderr = run_fuse("-o", "fused.npy", "--columns", "age", table="users.csv")
    assert status == 0
    assert "unmatched_user" in stderr


def test_formula_is_written_to_xlsx_as_text(run_fuse, example):
    table = example.table.replace({"interest": {"food": "=SUM(A1)"}})
    table.to_csv("users.csv")
    assert run_fuse("-o", "fused.npy", "--completed", "all.xlsx", table="users.csv")[0] == 0
    cells = [cell for cell in openpyxl.load_workbook("all.xlsx").active["D"] if cell.value == "=SUM(A1)"]
    assert len(cells) > (table["interest"] == "=SUM(A1)").sum()
    assert {cell.data_type for cell in cells} == {"s"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "No output is named"),
        (("extra", "-o", "f.csv"), "Give each a name of its own"),
        (("-o", "f.csv", "--use-rep=X_pca"), "none of the embeddings is one"),
        (("-o", "f.csv", "--metod=light"), "Did you mean: method"),
        (("-o", "f.csv", "--method=best"), "auto|inductive"),
        (("-o", "f.csv", "--neighbors=0"), "neighbors"),
        (("-o", "f.csv", "--optimizer=sgd"), "--learning-rate"),
        (("-o", "f.csv", "--kind", "age"), "--kind zip=category"),
        (("-o", "f.csv", "--label", "churn"), "'churn'"),
        (("-o", "f.csv", "--budget=0"), "positive integer"),
        (("-o", "f.csv", "--intervals"), "--completed"),
        (("-o", "f.csv", "--report", "r.pdf"), ".html"),
        (("-o", "f.csv", "--completed", "f.csv"), "f.csv"),
        (("-o", "f.csv", "--model", "absent/m.npz"), "absent"),
        (("-o", "f.docx"), "f.docx"),
    ],
)
def test_bad_input_gives_status_2_one_message_and_no_file(run_fuse, tmp_path, flags, message):
    status, stdout, stderr = run_fuse(*flags)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not list(tmp_path.iterdir())


def test_ids_that_the_format_cannot_hold_are_rejected_before_the_fit(points, example, monkeypatch):
    monkeypatch.setattr("points_jax.tables.pipeline.fuse_arrays", None)
    for name, frame in {"u.csv": example.embeddings, "a.csv": example.table}.items():
        frame.rename(index=lambda user: f"user {user}").to_csv(name)
    status, _, stderr = points("fuse", "u.csv", "a.csv", "-o", "fused.emb")
    assert status == 2
    assert "ids with spaces" in stderr


def test_input_path_is_rejected_as_an_output(run_fuse, files):
    before = (files / "users.csv").read_bytes()
    assert run_fuse("-o", "f.csv", "--completed", files / "users.csv")[0] == 2
    assert (files / "users.csv").read_bytes() == before


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("inject_failure", "status", "message"),
    [
        (raise_disk_full, 2, "No space left"),
        (lambda: signal.raise_signal(signal.SIGINT), 130, "Stopped"),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, "Stopped"),
    ],
    ids=["full disk", "Ctrl-C", "terminated"],
)
@pytest.mark.usefixtures("stub_fit")
def test_failure_in_the_last_output_leaves_existing_files_unchanged(
    run_fuse, tmp_path, monkeypatch, request, inject_failure, status, message
):
    def write_partially(model, path):
        path.write_text("half")
        inject_failure()

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    monkeypatch.setattr("points_jax.api.model_file.write_model", write_partially)
    (tmp_path / "fused.csv").write_text("earlier")
    outcome = run_fuse("-o", "fused.csv", "--completed", "all.csv", "--model", "m.npz")
    assert outcome[0] == status
    assert message in outcome[2]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"fused.csv": "earlier"}


def parse_fit_kwargs(*flags):
    return commands._build_fit_kwargs(options.parse_arguments(["fuse", "a", "b", "-o", "c", *flags]).flags)


def test_method_choices_match_the_library():
    assert options.METHODS == pj.METHODS


def test_flag_defaults_match_the_library():
    assert parse_fit_kwargs()["config"] == pj.Config()


def test_flags_set_config_fields():
    expected = dataclasses.replace(pj.Config(), alpha=2.0, exact=False)
    assert parse_fit_kwargs("--alpha=2", "--noexact")["config"] == expected


def test_optimizer_flags_create_an_optimizer():
    assert parse_fit_kwargs("--optimizer", "sgd", "--learning_rate", "0.1")["config"].optimizer is not None


@pytest.mark.parametrize(
    ("parameter", "value", "expected"),
    [
        ("kinds", {"age": "count"}, "--kind 'age=count'"),
        ("kinds", None, "--kind"),
        ("id_column", "", "--id-column=''"),
        ("embedding_id_column", None, "--embedding-id-column"),
        ("nodes", "all", "--nodes all"),
        ("decimal", ".", "--decimal=."),
        ("drop", ["a", "b"], "--drop a,b"),
        ("missing", [-999], "--missing=-999"),
        ("intervals", True, "--intervals"),
        ("exact", False, "--noexact"),
        ("mesh", None, "`mesh`"),
    ],
)
def test_format_flag_spells_a_keyword_as_a_flag(parameter, value, expected):
    assert options.format_flag(parameter, value) == expected


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("kinds", {"it's $x": "date:%d/%m", "b": "count"}), ("drop", ["a, b", 'c"d', "e"]), ("label", "-a b")],
)
def test_formatted_flag_parses_back_to_its_value(parameter, value):
    assert parse_fit_kwargs(*shlex.split(options.format_flag(parameter, value)))[parameter] == value


def test_command_installs_the_flag_formatter_only_while_it_runs(run_fuse, monkeypatch):
    def raise_input_error(*args, **kwargs):
        raise pj.InputError(format_option("nodes", "all"))

    monkeypatch.setattr(commands, "fuse_tables", raise_input_error)
    assert run_fuse("-o", "f.csv")[2] == "points: --nodes all\n"
    assert format_option("nodes", "all") == "`nodes='all'`"


@pytest.mark.parametrize("name", ["drop", "columns", "missing"])
def test_repeated_list_flag_appends(name):
    assert parse_fit_kwargs(f"--{name}", 'p,"q, r"', f"--{name}", "-999")[name] == ["p", "q, r", "-999"]


@posix_only
@pytest.mark.usefixtures("stub_fit")
def test_outputs_are_as_private_as_the_inputs(run_fuse, saved, tmp_path):
    saved("private.csv", "x").chmod(0o600)
    saved("all.csv", "earlier").chmod(0o644)
    assert run_fuse("-o", "f.npy", "--completed", "all.csv", "--model", "m.npz", table="private.csv")[0] == 0
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 4


def record_progress(monkeypatch, times, is_terminal):
    """Returns what stderr receives if progress is reported at each of `times`, in seconds."""
    clock, stderr = [0.0], io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    monkeypatch.setattr(sys, "stderr", stderr)
    with commands._show_progress() as progress:
        for seconds in times:
            clock[0] = seconds
            progress("searching", seconds / 120)
    return stderr.getvalue()


@pytest.mark.parametrize(("is_terminal", "seconds"), [(True, 0.5), (False, 9)])
def test_short_run_shows_no_progress(monkeypatch, is_terminal, seconds):
    assert record_progress(monkeypatch, [0, seconds], is_terminal) == ""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_run_shows_the_stage_and_percentage(monkeypatch, is_terminal):
    assert re.search(r"searching +50%", record_progress(monkeypatch, [60], is_terminal))


def test_progress_in_a_log_is_one_complete_line_per_interval(monkeypatch):
    output = record_progress(monkeypatch, [30, 31, 60], is_terminal=False)
    assert re.fullmatch(r"searching +25%[^\r\n]*\nsearching +50%[^\r\n]*\n", output)


def test_progress_bar_on_a_terminal_is_erased(monkeypatch):
    assert re.fullmatch(r"[^\n]*\r +\r", record_progress(monkeypatch, [60], is_terminal=True))


def run_python(code, directory):
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=False
    )


def test_help_does_not_import_jax_numpy_or_pandas(tmp_path):
    process = run_python(
        "import sys; from points_jax.cli import main; main(['--help']); main(['fuse', '-h'])\n"
        "print({'jax', 'numpy', 'pandas'} & set(sys.modules))",
        tmp_path,
    )
    assert "points predict MODEL" in process.stdout
    assert "--id-column NAME" in process.stdout
    assert process.stdout.endswith("set()\n")


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    """The directory and process of two runs on numeric inputs. SIGKILL ends the second as it writes."""
    directory, rng = tmp_path_factory.mktemp("killed"), np.random.default_rng(0)
    np.save(directory / "u.npy", rng.normal(size=(40, 3)))
    np.save(directory / "a.npy", np.where(np.arange(40)[:, None] < 30, rng.normal(size=(40, 2)), np.nan))
    process = run_python(
        "import os, sys; from points_jax.api import model_file; from points_jax.cli import main\n"
        "argv = 'fuse u.npy a.npy --method inductive -o f.csv --completed c.csv'.split()\n"
        "print(main(argv), {'sklearn', 'matplotlib'} & set(sys.modules), flush=True)\n"
        "open('f.csv', 'w').write('earlier'); os.remove('c.csv')\n"
        "model_file.write_model = lambda *_: os.kill(os.getpid(), 9)\n"
        "main([*argv, '--model', 'm.npz'])",
        directory,
    )
    assert process.returncode == -signal.SIGKILL, process.stderr
    return directory, process


@posix_only
def test_numeric_run_does_not_import_sklearn_or_matplotlib(killed_run):
    assert killed_run[1].stdout == "0 set()\n"


@posix_only
def test_command_populates_the_compilation_cache(killed_run):
    assert any((killed_run[0] / "cache" / "points-jax").glob("*-cache"))


@posix_only
def test_sigkill_leaves_the_existing_output_and_no_partial_output(killed_run):
    directory = killed_run[0]
    names = {path.name for path in directory.iterdir() if not path.match(".*.part")}
    assert names == {"u.npy", "a.npy", "f.csv", "cache"}
    assert (directory / "f.csv").read_text() == "earlier"


def test_private_cache_is_limited_and_survives_a_truncated_entry(tmp_path):
    process = run_python(
        "import jax, numpy as np; from points_jax.cli import cache\n"
        "cache.enable_compilation_cache(); jax.jit(jax.lax.neg)(np.ones(2))\n"
        "[entry] = cache.create_private_directory().glob('*-cache'); entry.write_bytes(b'')\n"
        "jax.clear_caches()\n"
        "print(jax.jit(jax.lax.neg)(np.ones(2)), jax.config.jax_compilation_cache_max_size >> 20)",
        tmp_path,
    )
    assert process.stdout == "[-1. -1.] 256\n"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache.create_private_directory()


@posix_only
def test_cache_directory_is_private(cache_directory):
    assert cache_directory.stat().st_mode & 0o777 == 0o700


@posix_only
@pytest.mark.parametrize("relative_path", [".", ".."])
def test_cache_is_disabled_if_others_can_write_to_it_or_its_parent(cache_directory, relative_path):
    (cache_directory / relative_path).chmod(0o777)
    assert cache.create_private_directory() is None


@posix_only
def test_cache_is_disabled_if_another_user_owns_it(cache_directory, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: cache_directory.stat().st_uid + 1)
    assert cache.create_private_directory() is None


@posix_only
def test_cache_is_disabled_if_it_is_a_symlink(cache_directory, tmp_path):
    cache_directory.symlink_to(cache_directory.rename(tmp_path / "target"))
    assert cache.create_private_directory() is None


@pytest.fixture
def small_demo(example, monkeypatch):
    """Makes the demo use the small example, and skip the report."""
    monkeypatch.setattr(demo, "make_example", lambda: example)
    monkeypatch.setattr("points_jax.report.render", lambda result, context: "page")


@pytest.mark.usefixtures("small_demo")
def test_demo_prints_scores_that_beat_the_baselines(points):
    status, stdout, _ = points("demo")
    assert status == 0
    assert re.search(r"Errors injected into users.csv: 4, of which.*\n.*the mean score goes from", stdout)
    rows = {line.split()[0]: line.split()[-4:] for line in stdout.strip().splitlines() if line}
    for name in ("age", "sessions", "interest", "joined"):
        score, mean_score, ridge_score, _ = map(float, rows[name])
        assert score > ridge_score > mean_score


@pytest.mark.usefixtures("small_demo", "stub_fit")
def test_demo_overwrites_only_its_own_files(points, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_simulate_review", lambda example, result: "")
    assert [points("demo")[0] for _ in range(2)] == [0, 0]
    modified_path = tmp_path / "points-demo" / "users.csv"
    modified_path.write_text("modified")
    status, _, stderr = points("demo")
    assert (status, modified_path.read_text()) == (2, "modified")
    assert "would replace your" in stderr
