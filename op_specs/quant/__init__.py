"""The quantisers, and the number formats that they share with the quantised matmuls."""
