"""`points suggest`: writes the first labeling form, from embeddings alone."""

import pathlib
import sys

import pandas as pd

from points_jax.cli import next_command, options, sources
from points_jax.io import atomic
from points_jax.io.write import validate_output_format, validate_output_paths, write_frame
from points_jax.tables.review.first_rows import suggest_rows

_DEFAULT_COLUMN = "label"


def run_suggest(request: options.Request) -> None:
    """Writes the suggested ids with empty columns, and prints the command that reads the filled-in form."""
    flags, path = request.flags, pathlib.Path(request.flags.output)
    input_paths = [sources.parse_path(file) for file in request.files]
    validate_output_paths([path], input_paths)
    validate_output_format(path, numeric=False)
    obsm_keys, id_column = getattr(flags, "use-rep"), flags["embedding-id-column"].value
    embeddings = sources.resolve_fit_inputs([*request.files, str(path)], obsm_keys, embeds_text=False)[0]
    ids = suggest_rows(embeddings, flags.budget, embedding_id_column=id_column, encoding=flags.encoding)
    form = pd.DataFrame(index=ids, columns=list(dict.fromkeys(flags.columns or [_DEFAULT_COLUMN])), dtype=str)
    with atomic.write_atomically(path, max_mode=atomic.compute_max_mode(path, input_paths)) as temporary_path:
        write_frame(form, path, temporary_path=temporary_path)
    inherited = next_command.get_present_flags(request, ["use-rep", "embedding-id-column", "encoding"])
    command = next_command.format_fuse_command(
        [*request.files, str(path)], inherited | {"completed": "completed.csv"}
    )
    print(
        f"Wrote {len(ids):,} ids to {path}. Fill in its empty cells, then run:\n  {command}", file=sys.stderr
    )
