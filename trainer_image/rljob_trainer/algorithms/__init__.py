"""One file for each algorithm. `rljob_api.algorithms` is the table that names them."""
