"""Takes a rank from its flags to a running engine: picks the device and kernels, loads, sizes and checks."""
