"""Measures the CPU that each process of the service spends on a request, with a stand-in for the GPU."""
