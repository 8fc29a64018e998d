"""Quantized weights: one form for all, read from each checkpoint's layout or made from 16 bits."""
