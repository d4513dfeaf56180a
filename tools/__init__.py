"""Tools for working on rljob. None of this ships."""
