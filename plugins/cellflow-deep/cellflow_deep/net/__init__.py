"""Fine-tuning and quantization of the weights of the `net` segmenter."""
