"""Matrix products: plain, quantised, and through experts."""
