import os

import pytest

from points_jax.io.atomic import compute_max_mode


@pytest.fixture
def public_part(saved, tmp_path):
    """A world-readable file in a private directory."""
    (tmp_path / "parts").mkdir(0o700)
    path = saved("parts/part", "x")
    path.chmod(0o644)
    return path


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o644, 0o777), (0o640, 0o770), (0o600, 0o700), (0o400, 0o700)]
)
def test_most_restrictive_input_determines_the_mode(saved, tmp_path, mode, expected):
    public, other = saved("public", "x"), saved("other", "x")
    public.chmod(0o644)
    other.chmod(mode)
    assert compute_max_mode(tmp_path / "out", [public, other]) == expected


def test_group_access_is_removed_if_the_output_has_another_group(saved, tmp_path, monkeypatch):
    source = saved("in", "x")
    source.chmod(0o640)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "getegid", lambda: source.stat().st_gid + 1)
    assert compute_max_mode(tmp_path / "out", [source]) == 0o700


def test_private_directory_restricts_an_output_outside_it(public_part, tmp_path):
    assert compute_max_mode(tmp_path / "out", [public_part]) == 0o700


def test_private_directory_does_not_restrict_an_output_inside_it(public_part):
    assert compute_max_mode(public_part.parent / "out", [public_part]) == 0o777


@pytest.mark.parametrize(("part_mode", "expected"), [(0o644, 0o777), (0o600, 0o700)])
def test_files_in_an_input_directory_determine_the_mode(public_part, tmp_path, part_mode, expected):
    public_part.parent.chmod(0o755)
    public_part.chmod(part_mode)
    assert compute_max_mode(tmp_path / "out", [public_part.parent]) == expected
