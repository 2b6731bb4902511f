"""Timing receipts: measuring chunks (`local`, `remote`, `trace`), and the figures that follow from them (`receipt`)."""
