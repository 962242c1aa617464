"""The kernels, each beside the function that launches it. Importing any of them imports Triton."""
