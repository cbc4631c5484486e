"""`mcbm workbench`: the views of the report on a local server, with the means to edit."""
