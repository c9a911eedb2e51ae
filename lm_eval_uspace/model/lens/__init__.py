"""Make the U-Space basis, from a published lens or by fitting one to the model.

`basis.py` is the entry point. `terms.py` reads the anchors and poles, and `published.py` reads a
published lens. `fit.py` fits the basis with the backward passes of `pullback.py`, once
`gradient_check.py` has shown that the model's gradients are right.
"""
