import pytest

from points_jax.io.atomic import OWNER_ONLY, write_atomically


def test_existing_file_is_replaced_only_when_the_block_ends(saved, tmp_path):
    path = saved("out", "old")
    with write_atomically(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


def test_replaced_file_keeps_its_mode(saved):
    path = saved("out", "old")
    path.chmod(0o600)
    expected = path.stat().st_mode
    with write_atomically(path) as temporary:
        temporary.write_text("new")
    assert path.stat().st_mode == expected


def test_exception_leaves_no_file(tmp_path):
    with pytest.raises(KeyError), write_atomically(tmp_path / "out") as temporary:
        temporary.write_text("partial")
        raise KeyError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exists", [False, True])
def test_mode_limit_applies_from_creation(tmp_path, exists):
    path = tmp_path / "out"
    if exists:
        path.touch()
        path.chmod(0o666)
    with write_atomically(path, max_mode=OWNER_ONLY) as temporary:
        assert temporary.stat().st_mode & 0o777 == 0o600
    assert path.stat().st_mode & 0o777 == 0o600
