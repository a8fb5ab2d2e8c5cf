"""The GGUF container: headers, keys, stored tensors and the writer."""
