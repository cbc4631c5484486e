"""The sparse linear head: its solver, the measures NCC and NEC, and the search for a target."""

from mcbm.sparse.measures import ncc, nec
from mcbm.sparse.search import fit_to_ncc, fit_to_nec
from mcbm.sparse.solver import Head, solve

__all__ = ["Head", "fit_to_ncc", "fit_to_nec", "ncc", "nec", "solve"]
