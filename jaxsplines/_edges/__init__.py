"""Where the library meets tables, files, plots and other optional packages."""
