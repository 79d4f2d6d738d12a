"""The command's flags: their definitions, parsing, help text and spelling in messages."""

import re
import shlex
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

from points_jax.errors import InputError

METHODS = ("auto", "inductive", "fixed", "points", "light")
_HELP_INDENT, _HELP_WIDTH = 30, 100
OUTPUT_FLAG_NAMES = (
    "output",
    "completed",
    "probabilities",
    "suspects",
    "suggest",
    "review",
    "estimates",
    "report",
    "model",
)
_EXAMPLE = "points fuse users.emb users.csv -o fused.parquet --completed completed.csv --report report.html"
_KINDS = "number, count, boolean, category, date, date:FORMAT, tags, vector, text or keep"


class _ListFlag(flags.MultiFlag):
    """A comma-separated list. Unlike absl's list flag, a repeated use appends to it."""

    def parse(self, arguments: str) -> None:  # type: ignore[override]
        super().parse(flags.ListParser().parse(arguments))


class _FlagSpec(NamedTuple):
    """The definition of a flag. An empty `metavar` makes it boolean, and a None `parser` keeps the string."""

    name: str
    metavar: str
    help: str
    default: Any = None
    parser: flags.ArgumentParser | None = None
    flag_class: type[flags.Flag] = flags.Flag

    def create_flag(self) -> flags.Flag:
        """Creates a new absl flag, since flags hold their parsed values."""
        if not self.metavar:
            return flags.BooleanFlag(self.name, self.default, self.help)
        parser: flags.ArgumentParser = self.parser or flags.ArgumentParser()
        alias = "o" if self.name == "output" else None
        return self.flag_class(parser, flags.ArgumentSerializer(), self.name, self.default, self.help, alias)

    def format_help(self) -> str:
        """Formats this flag's entry in `--help`."""
        prefix = "-o, --" if self.name == "output" else "--no" if self.default is True else "--"
        text = self.help + "; may be repeated" * (self.flag_class is not flags.Flag)
        if self.metavar and self.default not in (None, []):
            text += f" (default: {self.default})"
        usage = f"  {prefix}{self.name} {self.metavar}".ljust(_HELP_INDENT)
        return textwrap.fill(text, _HELP_WIDTH, initial_indent=usage, subsequent_indent=" " * _HELP_INDENT)


_FLOAT, _INTEGER, _Enum = flags.FloatParser(), flags.IntegerParser(), flags.EnumParser
_OUTPUT_FLAGS = [
    _FlagSpec("output", "FILE", "the fused embeddings"),
    _FlagSpec("completed", "FILE", "the table, with missing values imputed"),
    _FlagSpec("probabilities", "FILE", "each node's most probable classes and tags"),
    _FlagSpec("suspects", "FILE", "observed values that are probably errors, most probable first"),
    _FlagSpec("suggest", "FILE", "a labeling form with the most informative unlabeled nodes"),
    _FlagSpec("budget", "N", "the number of nodes in the form", 100, flags.IntegerParser(lower_bound=1)),
    _FlagSpec("precision", "P", "mark the imputed cells of which a fraction P is right", parser=_FLOAT),
    _FlagSpec(
        "within", "NAME=X", "for --precision, a number's or date's tolerance", [], flag_class=_ListFlag
    ),
    _FlagSpec("review", "FILE", "a form with the imputed cells that --precision does not accept"),
    _FlagSpec("intervals", "", "add a 90% prediction interval for each number and date", False),
    _FlagSpec("marks", "", "omit the imputation indicators, probabilities, means and `trusted`", True),
]
_FIT_OUTPUT_FLAGS = [
    _FlagSpec("estimates", "FILE", "means and class shares over all nodes, with 95% intervals"),
    _FlagSpec("by", "COLUMN", "the groups of --estimates"),
    _FlagSpec("report", "FILE", "an HTML validation report; it shows ids and observed values"),
    _FlagSpec("model", "FILE", "a model for `points predict`; it contains the observed values"),
    _FlagSpec("label", "COLUMN", "exclude it from the fusion, and evaluate the fusion by predicting it"),
]
_ANSWERS_FLAG = _FlagSpec(
    "answers", "FILE", "a filled-in form or list, which overrides the table", [], flag_class=flags.MultiFlag
)
_INPUT_FLAGS = [
    _FlagSpec("id-column", "NAME", "the table's id column, if not the first"),
    _FlagSpec("embedding-id-column", "NAME", "the same, for a table of embeddings"),
    _FlagSpec("use-rep", "A,B", "the keys of `obsm` to read from an .h5ad file", [], flag_class=_ListFlag),
    _FlagSpec("nodes", "WHICH", "'all' keeps rows with no embedding", "embedded", _Enum(["embedded", "all"])),
    _FlagSpec("encoding", "NAME", "of text files, such as cp1252 or utf-16", "utf-8"),
    _FlagSpec("decimal", "MARK", "'.' or ',', where the table is ambiguous", parser=_Enum([".", ","])),
]
_EMBEDDER_FLAGS = [
    _FlagSpec("embedding-model", "NAME", "an ONNX text model: a Hugging Face repository, or a directory"),
    _FlagSpec("cache", "", "neither reuse nor store the vectors of texts", True),
]
_TEXT_FLAGS = [
    _FlagSpec("embed", "A,B", "embed these text columns", flag_class=_ListFlag),
    _FlagSpec(
        "classes",
        "COLUMN=FILE",
        "a category's class names, as a prior; it needs no label",
        [],
        flag_class=flags.MultiFlag,
    ),
    *_EMBEDDER_FLAGS,
]
_COLUMN_FLAGS = [
    _FlagSpec("columns", "A,B", "use only these columns", flag_class=_ListFlag),
    _FlagSpec("drop", "A,B", "exclude these columns", [], flag_class=_ListFlag),
    _FlagSpec("include", "A,B", "use these columns, which --previous excluded", [], flag_class=_ListFlag),
    _FlagSpec("kind", "NAME=KIND", _KINDS, [], flag_class=flags.MultiFlag),
    _FlagSpec("missing", "A,B", "additional missing-value markers, such as -999", [], flag_class=_ListFlag),
]
_METHOD_FLAGS = [
    _FlagSpec("batch", "COLUMN", "correct the embeddings for the batches in this column"),
    _FlagSpec("method", "NAME", ", ".join(METHODS), "auto", _Enum(METHODS)),
    _FlagSpec("distance", "NAME", "euclidean or cosine", "euclidean", _Enum(["euclidean", "cosine"])),
    _FlagSpec("exact", "", "force the exact k-NN graph; --noexact forces the approximate one"),
    _FlagSpec("previous", "MODEL", "keep this model's fused space, column kinds and column selection"),
    _FlagSpec("strength", "X", "of the fusion; 0 turns it off (default: 1, or --previous's)", parser=_FLOAT),
    _FlagSpec("seed", "N", "for folds and samples", 0, flags.IntegerParser(lower_bound=0)),
]
_PAPER_FLAGS = [
    _FlagSpec("alpha", "X", "the weight of attribute distances", 1.0, _FLOAT),
    _FlagSpec("beta", "X", "the weight of embedding distances", 1.0, _FLOAT),
    _FlagSpec("neighbors", "N", "neighbors per node", 5, _INTEGER),
    _FlagSpec("candidates", "N", "candidate neighbors per node in `light`", 100, _INTEGER),
    _FlagSpec("iterations", "N", "the maximum number of iterations", 20, _INTEGER),
    _FlagSpec("tolerance", "X", "the relative change that counts as converged", 1e-3, _FLOAT),
    _FlagSpec("optimizer", "NAME", "sgd or adam, replacing preconditioning", parser=_Enum(["sgd", "adam"])),
    _FlagSpec("learning-rate", "X", "for --optimizer", parser=_FLOAT),
]


class _Command(NamedTuple):
    usage: str
    description: str
    flag_groups: dict[str, list[_FlagSpec]]
    file_counts: range = range(2, sys.maxsize)


_COMMANDS = {
    "fuse": _Command(
        "points fuse [EMBEDDINGS ...] ATTRIBUTES OUTPUT_FLAG... [flags]",
        "Impute a table of attributes from embeddings, and fuse the two.\n"
        "Name several sources as NAME=FILE. One .h5ad file may hold both embeddings and attributes.\n"
        "With --embed, the embeddings come from the table's own text.",
        {
            "Outputs (the extension selects the format)": _OUTPUT_FLAGS + _FIT_OUTPUT_FLAGS,
            "Input": [_ANSWERS_FLAG, *_INPUT_FLAGS],
            "Text": _TEXT_FLAGS,
            "Columns": _COLUMN_FLAGS,
            "Method": _METHOD_FLAGS,
            "The paper's methods": _PAPER_FLAGS,
        },
    ),
    "predict": _Command(
        "points predict MODEL [EMBEDDINGS ...] [ATTRIBUTES] OUTPUT_FLAG... [flags]",
        "Impute and fuse new nodes with a model from `fuse --model`.\nPass any of its sources as NAME=FILE.\n"
        "A model that was fitted with --embed takes a table of text.",
        {
            "Outputs (the extension selects the format)": _OUTPUT_FLAGS,
            "Input": _INPUT_FLAGS,
            "Text": _EMBEDDER_FLAGS,
        },
    ),
    "suggest": _Command(
        "points suggest EMBEDDINGS ... -o FORM [flags]",
        "Choose the first nodes to label, where none has a label yet.",
        {
            "Form": [
                _FlagSpec("output", "FILE", "the ids, with empty columns to fill in"),
                _FlagSpec(
                    "columns", "A,B", "the names of those columns (default: label)", flag_class=_ListFlag
                ),
                *(spec for spec in _OUTPUT_FLAGS if spec.name == "budget"),
            ],
            "Input": [x for x in _INPUT_FLAGS if x.name in ("embedding-id-column", "use-rep", "encoding")],
        },
        range(1, sys.maxsize),
    ),
    "demo": _Command(
        "points demo [DIRECTORY]",
        "Write a synthetic dataset to DIRECTORY (default: points-demo), fuse it, and score the result.",
        {},
        range(2),
    ),
}
FLAG_NAMES = {spec.name for group in _COMMANDS["fuse"].flag_groups.values() for spec in group}


class Request(NamedTuple):
    """A parsed command line. `files` are the positional arguments."""

    command: str
    files: list[str]
    flags: flags.FlagValues


def parse_arguments(argv: Sequence[str]) -> Request | str:
    """Parses `argv` into a request, or returns the help or version text. Raises InputError on misuse."""
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help", "help"):
        return _format_help(arguments[0]) if arguments and arguments[0] in _COMMANDS else _format_overview()
    if name == "--version":
        import importlib.metadata

        return f"points {importlib.metadata.version('points-jax')}"
    if name not in _COMMANDS:
        raise InputError(f"Unknown command {name!r}. Use {', '.join(_COMMANDS)}, or see `points --help`.")
    if {"-h", "--help"} & set(arguments):
        return _format_help(name)
    command, flag_values = _COMMANDS[name], flags.FlagValues()
    for group in command.flag_groups.values():
        for spec in group:
            flags.DEFINE_flag(spec.create_flag(), flag_values, __name__)
    arguments = [re.sub(r"^--[\w-]+", lambda match: match[0].replace("_", "-"), word) for word in arguments]
    try:
        files = flag_values(["points", *arguments])[1:]
    except flags.Error as error:
        message = f"{str(error).rstrip('. ')}. See `points {name} --help`."
        raise InputError(message.replace("?.", "?")) from None
    if name == "fuse" and len(files) == 1 and files[0].lower().endswith(".h5ad"):
        files *= 2  # the file holds both the embeddings and the attributes
    # A refit may inherit --embed.
    is_table_only = name == "fuse" and len(files) == 1 and (flag_values.embed or flag_values.previous)
    if len(files) not in command.file_counts and not is_table_only:
        hint = " Add a file of embeddings, or name a text column with --embed." * (name == "fuse")
        raise InputError(f"Expected `{command.usage}`, but the files given are {files}.{hint}")
    outputs = [output for output in OUTPUT_FLAG_NAMES if output in flag_values]
    if outputs and not any(flag_values[output].value for output in outputs):
        raise InputError(f"No output is named. Give at least one of {', '.join(map(format_flag, outputs))}.")
    return Request(name, files, flag_values)


def format_flag(parameter: str, value: object = None) -> str:
    """Spells a Python keyword argument as a shell user would type it. This is an `OptionFormatter`.

    A parameter that has no flag keeps its Python name.

    >>> print(format_flag("kinds", {"age": "count"}), format_flag("id_column", ""), format_flag("drop"))
    --kind 'age=count' --id-column='' --drop
    """
    name = "kind" if parameter == "kinds" else parameter.replace("_", "-")
    if name not in FLAG_NAMES:
        return f"`{parameter}`" if value is None else f"`{parameter}={value!r}`"
    if value is None or isinstance(value, bool):
        return f"--no{name}" if value is False else f"--{name}"
    if isinstance(value, Mapping):  # always quoted, so that the pair stands out in a sentence
        pairs = (f"{key}={item}".replace("'", "'\"'\"'") for key, item in value.items())
        return " ".join(f"--{name} '{pair}'" for pair in pairs)
    if isinstance(value, list | tuple):  # list flags are parsed as CSV
        items = (str(item).replace('"', '""') for item in value)
        value = ",".join(f'"{item}"' if re.search('[,"]', item) else item for item in items)
    # An empty value, or one such as "." or "-999", would not read as an argument after a space.
    return f"--{name}{' ' if str(value)[:1].isalnum() else '='}{shlex.quote(str(value))}"


def _format_overview() -> str:
    """Formats `points --help`."""
    lines = ["Impute missing node attributes from embeddings, and fuse both into better embeddings.", ""]
    for command in _COMMANDS.values():
        lines += [f"  {command.usage}", f"      {command.description.splitlines()[0]}"]
    return "\n".join([*lines, f"\nFor example:\n  {_EXAMPLE}\n\n`points COMMAND --help` lists the flags."])


def _format_help(name: str) -> str:
    """Formats `points NAME --help`."""
    lines = [f"Usage: {_COMMANDS[name].usage}", "", _COMMANDS[name].description]
    for title, group in _COMMANDS[name].flag_groups.items():
        lines += ["", f"{title}:", *(spec.format_help() for spec in group)]
    return "\n".join(lines)
