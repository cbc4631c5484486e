"""The methods: each module turns features into concepts and a concept layer.

Each has two functions of the same arguments. `learn` returns the features that the layer reads,
and the concept set. `estimate` returns the number of concepts, and what `learn` would cost.
"""

from mcbm.methods import dn, lf, mcbm, vlg

METHODS = {"mcbm": mcbm, "lf": lf, "dn": dn, "vlg": vlg, "vlg-ca": vlg}
