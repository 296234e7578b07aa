"""Tables, files, chunked runs, figures and scikit-learn: all that needs optional packages."""
