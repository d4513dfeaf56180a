"""One file for each algorithm, and what they share. `rljob_api.algorithms` is the table that names them."""
