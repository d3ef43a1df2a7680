"""llama.cpp's GGUF files, through the `gguf` package."""
