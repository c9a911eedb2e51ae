"""The U-Space basis: from a published Jacobian lens, or fitted from the model alone."""
