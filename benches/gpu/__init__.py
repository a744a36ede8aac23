"""The parts of benches/gpu-check."""
