"""The console in headless Chromium, against a compiler and two decoders that have keys."""
