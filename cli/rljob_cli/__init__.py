"""The `rljob` command. A command imports what it needs when it runs, so most never load torch."""
