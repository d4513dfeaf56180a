"""Users' data files, as rows."""
