"""The command that continues a labeling loop."""

import shlex

from points_jax.cli import next_command, options, report_context

ARGUMENTS = [
    "fuse",
    "my items.emb",
    "t.csv",
    "--kind",
    "a b=count",
    "--drop",
    'x,"y,z"',
    "--nomarks",
    "--missing=-1",
]


def parse_next(arguments, empty_outputs=()):
    command = next_command.format_next_command(options.parse_arguments(arguments), empty_outputs)
    return command and options.parse_arguments(shlex.split(command)[1:])


def test_next_command_keeps_the_flags_and_reads_the_written_forms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ask-2.csv").touch()
    arguments = [*ARGUMENTS, "--answers", "old.csv", "--suggest", "ask.csv", "--suspects", "check-4.xlsx"]
    request, original = parse_next(arguments), options.parse_arguments(arguments)
    changes = {
        "answers": ["old.csv", "check-4.xlsx", "ask.csv"],
        "suggest": "ask-3.csv",
        "suspects": "check-5.xlsx",
    }
    assert request.files == original.files
    assert request.flags.flag_values_dict() == original.flags.flag_values_dict() | changes


def test_there_is_no_next_command_without_a_row_to_fill_in():
    assert parse_next([*ARGUMENTS, "--suspects", "check.csv"], ["suspects"]) == ""


def test_report_steps_never_overwrite_a_written_form(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = options.parse_arguments(
        ["fuse", "e.emb", "data/t.csv", "--suggest", "review.csv", "--budget", "7"]
    )
    context = report_context.build_run_context(request, ())
    prefix = "points fuse e.emb data/t.csv"
    assert context[:2] == ("t.csv", 7)
    refit_command = f"{prefix} --suggest review-2.csv --budget 7 --answers review.csv"
    assert context.make_step("suggest", None) == ("review.csv", "", refit_command)
    assert context.make_step("review", 0.9) == (
        "review-2.csv",
        f"{prefix} --review review-2.csv --precision 0.9 --completed completed.csv",
        f"{prefix} --review review-3.csv --precision 0.9 --completed completed.csv --answers review-2.csv",
    )
