"""One `base.ColumnEncoder` for each kind of column, and the detection of a column's kind."""
