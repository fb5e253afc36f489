"""From a checkpoint's tensors to packed weights: formats, calibration and packed files."""
