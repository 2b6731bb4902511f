"""FLOP formulas, device peaks, per-chunk rows, their store and reports."""
