"""Architectural rules that import-linter cannot check."""

import ast
import pathlib
import re

import points_jax
from points_jax.cli import options

PACKAGE = pathlib.Path(points_jax.__file__).parent


def test_package_has_at_most_eight_top_level_modules():
    assert 0 < len(list(PACKAGE.glob("*.py"))) <= 8


def test_only_the_cli_package_spells_flags():
    """Other packages must call `format_option`, since a library user cannot pass a flag."""
    flag_pattern = re.compile(rf"(?<![\w-])--(no)?({'|'.join(options.FLAG_NAMES)})(?![\w-])")
    violations = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}: {match[0]}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if not path.is_relative_to(PACKAGE / "cli")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for match in flag_pattern.finditer(node.value)
    ]
    assert violations == []
