"""The `net` segmenter: convolutional networks on ONNX Runtime."""
