"""Make the U-Space basis, from a published lens or by fitting one to the model.

`basis.py` is the entry point. `terms.py` reads the words, and `published.py` a published lens.
`fit.py` fits the basis with the backward passes of `pullback.py`, once `gradient_check.py` has
shown that they can be trusted.
"""
