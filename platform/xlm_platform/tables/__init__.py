"""One reader of tables, for tasks, bitext and corpora: CSV, TSV, JSON, JSON lines, Parquet and Arrow."""
