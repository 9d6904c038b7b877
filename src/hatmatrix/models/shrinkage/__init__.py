"""Ridge, principal components, the lasso and the elastic net."""
