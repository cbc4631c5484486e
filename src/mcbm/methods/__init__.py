"""The methods. Each module's `learn` turns a `Study` into concepts and the features they read.

Its `estimate` returns the number of concepts, and what `learn` would cost.
"""

from mcbm.methods import dn, lf, paper, vlg

METHODS = {"mcbm": paper, "lf": lf, "dn": dn, "vlg": vlg, "vlg-ca": vlg}
